"""Runs each teacher once over a data set's fixed crops, before training."""

import hashlib
from contextlib import nullcontext, suppress
from pathlib import Path

import torch
from mmpretrain.registry import HOOKS
from torch import Tensor
from torch.utils.data import DataLoader

from cmtmae_mm.data.bands import WrongBands
from cmtmae_mm.data.decode import DamagedImage, Member
from cmtmae_mm.data.sampler import Draw
from cmtmae_mm.data.teacher_store import TeacherStore
from cmtmae_mm.engine.optim.wrapper import precision_of
from cmtmae_mm.engine.pretrain_runner import PretrainHook, PretrainRunner
from cmtmae_mm.models import CMTMAE, Teacher
from cmtmae_mm.models.sources import stored_key
from cmtmae_mm.runtime.console import Progress
from cmtmae_mm.runtime.locks import locked

IMAGES_AT_ONCE = 32


@HOOKS.register_module()
class TeacherStoreHook(PretrainHook):
    """Stores the teachers' outputs on disk, if the data set has `crops_per_image`.

    Args:
        folder: By default `teacher_store` beside the work folder, where both stages find it.
            Runs with one folder share the work.
    """

    priority = "ABOVE_NORMAL"

    def __init__(self, folder: str | None = None) -> None:
        self.folder = folder

    def before_train(self, runner: PretrainRunner) -> None:
        loop, model = runner.train_loop, runner.bare_model
        dataset = loop.dataset
        has_fixed_crops = getattr(dataset, "crops_per_image", None)
        if not has_fixed_crops or not model.teachers or loop.iter == loop.max_iters:
            return
        dataset.stores = {
            stored_key(name): self._filled_store(runner, name) for name in model.teachers
        }
        dataset.size = tuple(model.backbone.img_size)  # only the teachers needed larger crops

    def _filled_store(self, runner: PretrainRunner, name: str) -> TeacherStore:
        """Returns that teacher's store, once the ranks together have put every crop in it."""
        loop, teacher = runner.train_loop, runner.bare_model.teachers[name]
        parent = Path(self.folder or Path(runner.work_dir).with_name("teacher_store"))
        rows = len(loop.dataset) * loop.dataset.crops_per_image
        store = TeacherStore(parent / _store_name(runner, teacher), rows)
        with locked(store.folder, wait=True) if runner.rank == 0 else nullcontext():
            missing_chunks = loop.ranks.gather(store.missing())[0]  # as rank 0 sees them
            if missing_chunks:
                crops = sum(len(chunk) for chunk in missing_chunks)
                runner.logger.info(f"Storing the teacher's outputs for {crops:,} crops in {parent}")
                _fill(store, missing_chunks[runner.rank :: runner.world_size], runner, name)
            loop.ranks.wait()
            if runner.rank == 0:
                _fill_holes(store, runner, name)
            loop.ranks.wait()
        store.refresh()
        return store


def _store_name(runner: PretrainRunner, teacher: Teacher) -> str:
    """Returns a digest of all that decides the stored values, an edited image included.

    Work folders hold stores under this name, so the digested text is part of the stored format.
    """
    dataset = runner.train_loop.dataset
    facts = (
        teacher.fingerprint,
        *teacher.output_options,
        precision_of(runner.optim_wrapper) == "bf16",
        dataset.files.fingerprint(),
        (dataset.size, dataset.area, dataset.flip, dataset.crops_per_image),
    )
    texts = [repr(fact) for fact in facts]
    if not dataset.files.has_simple_crops:
        options = dataset.files.reading
        texts.append(
            f"Reading(bands={options.bands!r}, range={options.range!r}, fit={options.fit!r})"
        )
    digest = hashlib.sha256(f"({', '.join(texts)})".encode())
    for source in dataset.files.sources():
        file = source.shard if isinstance(source, Member) else source
        with suppress(OSError):  # a missing image counts as damaged
            status = file.stat()
            digest.update(f"{status.st_size},{status.st_mtime_ns};".encode())
    return digest.hexdigest()[:16]


def _fill(store: TeacherStore, chunks: list[range], runner: PretrainRunner, name: str) -> None:
    """Writes these chunks of rows. A damaged image leaves holes, which are marked with NaN."""
    dataset, workers = runner.train_loop.dataset, runner.train_loop.dataloader.num_workers

    def draws_of(chunk: range) -> list[Draw]:
        return [_draw_of(row, dataset.crops_per_image) for row in chunk]

    loader = DataLoader(
        dataset, batch_size=None, sampler=map(draws_of, chunks), num_workers=workers
    )
    with_progress = Progress(chunks, "Teacher", disable=runner.rank > 0)
    for chunk, batch in zip(with_progress, loader, strict=True):
        attention, features = _teacher_outputs(runner.bare_model, name, batch["inputs"])
        is_damaged = [draw.image in batch["damaged"] for draw in draws_of(chunk)]
        attention[is_damaged] = torch.nan
        store.write(chunk, attention, features)


def _fill_holes(store: TeacherStore, runner: PretrainRunner, name: str) -> None:
    """Tries the damaged images again, since a read error may have passed."""
    dataset = runner.train_loop.dataset
    for row in store.holes():
        with suppress(DamagedImage, WrongBands):
            crop = dataset.crop(_draw_of(row, dataset.crops_per_image)).permute(2, 0, 1)
            attention, features = _teacher_outputs(runner.bare_model, name, crop[None])
            store.fill_hole(row, attention[0], features[0])


def _draw_of(row: int, crops_per_image: int) -> Draw:
    return Draw(image=row // crops_per_image, visit=row % crops_per_image)


@torch.no_grad()
def _teacher_outputs(model: CMTMAE, name: str, crops: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the teacher's attention and features for these crops."""
    inputs = model.data_preprocessor({"inputs": crops})["inputs"]
    attention, features = [], []
    for part in inputs.split(IMAGES_AT_ONCE):
        output = model.ask(name, model.crops(part))
        attention.append(output.attention)
        features.append(output.all_features())
    return torch.cat(attention), torch.cat(features)
