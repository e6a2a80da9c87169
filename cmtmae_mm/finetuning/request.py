"""The arguments of `finetune`, in the form that its work folder records."""

from dataclasses import dataclass

from cmtmae_mm.engine.request import Request, as_source
from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.tasks.tiles import checked_tile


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
        self.teacher = self.teacher and as_source(self.teacher)

    @property
    def kind(self) -> str:
        """Its name in `KINDS`."""
        return "multi-label" if self.multi_label else self.task

    def check(self) -> None:
        check_choice("The task", self.task, ("classify", "segment", "detect"))
        checked_tile(self.tile, self.task != "classify")
        if self.multi_label and self.task != "classify":
            raise UserError("--multi-label is for `classify`.")
        if self.teacher and not self.unlabelled:
            raise UserError("--teacher labels photos for the student. Give them as --unlabelled.")
        super().check()
