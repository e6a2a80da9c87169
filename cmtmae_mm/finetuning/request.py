"""The arguments of `finetune`, in the form that its work folder records."""

from dataclasses import dataclass

from cmtmae_mm.engine.request import Request, recorded_weights
from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.tasks import task_named
from cmtmae_mm.tasks.base import Task


@dataclass(kw_only=True)
class FinetuneRequest(Request):
    task: str
    encoder: str
    train: str
    flip: bool = True
    multi_label: bool = False
    tile: list[int] | str | None = None
    unlabelled: str | list[str] | None = None
    teacher: str | None = None

    def __post_init__(self) -> None:
        if self.teacher:
            self.teacher = recorded_weights(self.teacher)

    @property
    def task_class(self) -> type[Task]:
        return task_named(self.task, self.multi_label)

    @property
    def reading(self) -> ImageOptions:
        return ImageOptions(self.bands, self.range, tile=self.tile)

    def check(self) -> None:
        task = self.task_class
        task.check_options(self.reading)
        if self.unlabelled:
            task.pseudo_labeller()  # which a task that cannot be taught refuses
        elif self.teacher:
            raise UserError("--teacher labels photos for the student. Give them as --unlabelled.")
        super().check()
