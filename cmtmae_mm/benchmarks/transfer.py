"""`cmtmae transfer`: every benchmark for every encoder, resumably, and one table."""

import copy
import gc
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope

from cmtmae_mm.benchmarks.configs import BENCHMARKS, benchmark_config
from cmtmae_mm.benchmarks.scores import SCORES_FILE, Scores, table
from cmtmae_mm.compat.installs import require
from cmtmae_mm.compat.text_files import config_text
from cmtmae_mm.engine.launch import train
from cmtmae_mm.engine.own_labels import check_labels
from cmtmae_mm.engine.runner import StrictRunner
from cmtmae_mm.engine.settings import check_unchanged
from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.evaluation.davis.propagation import segment_videos
from cmtmae_mm.evaluation.davis.scores import score_results
from cmtmae_mm.evaluation.davis.videos import first_mask, list_videos
from cmtmae_mm.models.encoder import load_encoder
from cmtmae_mm.models.teachers.base import fingerprint_of
from cmtmae_mm.runtime.devices import best_device, check_devices
from cmtmae_mm.runtime.files import absolute, read_json, write_json, write_text
from cmtmae_mm.runtime.locks import locked
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.public import public_name

TASKS = (*BENCHMARKS, "davis")
RECORD_FILE, TABLE_FILE = "transfer.json", "table.md"


class Job(NamedTuple):
    encoder: str  # as it was given
    task: str
    folder: Path
    config: Config | None  # DAVIS needs no training


def transfer(
    encoders: Sequence[str | Path] | str | Path,
    data: str | Path,
    work_dir: str | Path,
    *,
    tasks: Sequence[str] | None = None,
    devices: int = 1,
) -> dict[str, Scores]:
    """Does what `cmtmae transfer` does, and returns what `--json` prints."""
    given = [encoders] if isinstance(encoders, str | Path) else encoders
    names, chosen = list(dict.fromkeys(map(str, given))), list(dict.fromkeys(tasks or TASKS))
    for task in chosen:
        check_choice("--tasks", task, TASKS)
    check_devices(devices)
    root, folder = Path(absolute(data)), Path(absolute(work_dir))
    if (folder / TABLE_FILE).exists() and not (folder / RECORD_FILE).exists():
        raise UserError(f"{folder} holds a {TABLE_FILE} of its own. Choose another --work-dir.")
    with locked(folder):
        jobs = _plan(names, chosen, root, folder, devices)
        rows = _record(jobs, root, folder, devices)
        results: dict[str, Scores] = {name: {} for name in names}
        for job in jobs:
            if not (job.folder / SCORES_FILE).exists():
                _run(job, root, devices)
                gc.collect()
                torch.cuda.empty_cache()  # the next job may run in other processes
            results[job.encoder] |= read_json(job.folder / SCORES_FILE)
            text = _table_of(rows, folder)
            write_text(folder / TABLE_FILE, text)
    print(f"\n{text}\nTable: {folder / TABLE_FILE}")
    return results


def _plan(names: list[str], tasks: list[str], data: Path, folder: Path, devices: int) -> list[Job]:
    """An encoder's folder is named after its weights too, so other weights get new scores."""
    jobs: list[Job] = []
    earlier = _read_record(folder)["encoders"]
    for name in names:
        spec, state = read_encoder(name)
        digest = fingerprint_of(state, [spec.heads, *spec.mean, *spec.std])[:8]
        label = re.sub(r"[^\w-]+", "-", "/".join(Path(name).parts[-2:])).strip("-")[:60]
        known = [*earlier, *(job.folder.parent.name for job in jobs)]
        own = next((each for each in known if each.endswith(digest)), f"{label}-{digest}")
        source = name if public_name(name) or "://" in name else absolute(name)
        for task in tasks:
            job = Job(name, task, folder / own / task, None)
            if task in BENCHMARKS:
                config = benchmark_config(task, source, spec.as_standard(), data, devices)
                config.work_dir, config.resume = str(job.folder), True
                config.custom_hooks = [{"type": "mmpretrain.ScoresHook", "task": task}]
                job = job._replace(config=config)
            jobs.append(job)
    return jobs


def _read_record(folder: Path) -> dict[str, Any]:
    """The `settings` of each task, and the name of each of the `encoders` by its folder."""
    file = folder / RECORD_FILE
    return read_json(file) if file.exists() else {"settings": {}, "encoders": {}}


def _record(jobs: list[Job], data: Path, folder: Path, devices: int) -> dict[str, str]:
    """Checks all the data, which must be what earlier scores were of. Returns the `encoders`."""
    record = _read_record(folder)
    largest_batch_last = sorted(jobs, key=_batch_size)
    for task, job in {job.task: job for job in largest_batch_last}.items():
        print(f"Checking the data of {task}", flush=True)
        if job.config:
            now = {f"the data of {task}": _check_data(job.config, devices), "--devices": devices}
        else:
            now = {f"the data of {task}": _check_videos(data / "DAVIS")}
        if any(any((folder / own / task).glob("*")) for own in record["encoders"]):
            check_unchanged(record["settings"][task], now, folder)
        record["settings"][task] = now
    for job in jobs:
        record["encoders"][job.folder.parent.name] = job.encoder
    write_json(folder / RECORD_FILE, record)
    return record["encoders"]


def _batch_size(job: Job) -> int:
    return job.config.train_dataloader.batch_size if job.config else 0


def _check_data(given: Config, devices: int) -> str:
    """As the run would when it starts. Returns the size of the data, in words."""
    require(given.default_scope)
    config, sizes = copy.deepcopy(given), []
    with DefaultScope.overwrite_default_scope(config.default_scope):
        StrictRunner.complete(config)
        model = MODELS.build(config.model)
        for split in ("train", "val"):
            loader = config[f"{split}_dataloader"]
            dataset = StrictRunner.build_dataloader({**loader, "drop_last": False}, 0).dataset
            fewest = devices * loader.batch_size if loader.get("drop_last") else 1
            if len(dataset) < fewest:
                raise UserError(
                    f"{config.data_root} has {len(dataset):,} {split} images with labels, and the "
                    f"benchmark takes {fewest:,} images at once. Add more, or choose other --tasks."
                )
            check_labels(dataset, model, slice(None), is_training=split == "train")
            sizes.append(f"{len(dataset):,} {split}")
    return f"{' and '.join(sizes)} images"


def _check_videos(root: Path) -> str:
    videos = list_videos(root, "val")
    for video in videos:
        first_mask(video)
    return f"{sum(len(video.frames) for video in videos):,} frames"


def _run(job: Job, data: Path, devices: int) -> None:
    print(f"\n{job.task} of {job.encoder}, in {job.folder}", flush=True)
    if job.config is None:
        segment_videos(load_encoder(job.encoder).to(best_device()), data / "DAVIS", job.folder)
        mean = score_results(job.folder, data / "DAVIS")["J&F"]
        write_json(job.folder / SCORES_FILE, {"davis": 100 * mean})
        return
    file = job.folder.with_suffix(".py")
    write_text(file, config_text(job.config))
    train(file, devices)


def _table_of(encoders: dict[str, str], folder: Path) -> str:
    """A name that has stood for several weights gets their folder's name too."""
    uses, rows = Counter(encoders.values()), []
    for own, name in encoders.items():
        rows.append((f"{name} ({own})" if uses[name] > 1 else name, _saved_scores(folder / own)))
    return table(rows)


def _saved_scores(folder: Path) -> Scores:
    files = (folder / task / SCORES_FILE for task in TASKS)
    return {key: value for file in files if file.exists() for key, value in read_json(file).items()}
