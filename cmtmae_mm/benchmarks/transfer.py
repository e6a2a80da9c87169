"""`cmtmae transfer`: every benchmark for every encoder, resumably, and one table."""

import copy
import gc
import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope

from cmtmae_mm.benchmarks.configs import BENCHMARKS, benchmark_config
from cmtmae_mm.benchmarks.scores import TRANSFER_SCORES_FILE, TransferScores, markdown_table
from cmtmae_mm.compat.installs import require
from cmtmae_mm.compat.text_files import config_text
from cmtmae_mm.engine.label_checks import check_labels
from cmtmae_mm.engine.launch import train
from cmtmae_mm.engine.runner import StrictRunner
from cmtmae_mm.engine.settings import Settings, check_unchanged
from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.evaluation.davis.propagation import segment_videos
from cmtmae_mm.evaluation.davis.scores import score_results
from cmtmae_mm.evaluation.davis.videos import first_mask, list_videos
from cmtmae_mm.models.encoder import load_encoder
from cmtmae_mm.runtime.devices import best_device, check_devices
from cmtmae_mm.runtime.files import absolute, read_json, write_json, write_text
from cmtmae_mm.runtime.locks import locked
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.public import public_name
from cmtmae_mm.weights.spec import EncoderWeights
from cmtmae_mm.weights.tensor_files import digest_of_state

TRANSFER_TASKS = (*BENCHMARKS, "davis")
DAVIS_FOLDER = "DAVIS"  # in --data
TRANSFER_RECORD_FILE = "transfer.json"
TRANSFER_TABLE_FILE = "table.md"
LONGEST_LABEL = 60  # of an encoder's name, in its folder's


class TransferJob(NamedTuple):
    """One task for one encoder."""

    encoder: str  # as the user named it
    task: str
    folder: Path  # WORK_DIR/ENCODER/TASK
    config: Config | None  # DAVIS needs no training


class TransferRecord(NamedTuple):
    """What `transfer.json` holds."""

    settings: dict[str, Settings]  # by task: what its scores were measured on
    encoders: dict[str, str]  # each one's name, by its folder's


def transfer(
    encoders: Sequence[str | Path] | str | Path,
    data: str | Path,
    work_dir: str | Path,
    *,
    tasks: Sequence[str] | None = None,
    devices: int = 1,
) -> dict[str, TransferScores]:
    """Does what `cmtmae transfer` does, and returns what `--json` prints."""
    if isinstance(encoders, str | Path):
        encoders = [encoders]
    names = list(dict.fromkeys(map(str, encoders)))
    tasks = list(dict.fromkeys(tasks or TRANSFER_TASKS))
    for task in tasks:
        check_choice("--tasks", task, TRANSFER_TASKS)
    check_devices(devices)
    folder = TransferFolder(Path(absolute(work_dir)), Path(absolute(data)), devices)
    _check_data_folders(folder.data, tasks)
    return folder.run(names, tasks)


def _check_data_folders(data: Path, tasks: list[str]) -> None:
    missing = []
    for task in tasks:
        root = data / (BENCHMARKS[task].data if task in BENCHMARKS else DAVIS_FOLDER)
        if not root.is_dir():
            missing.append(f"{root} for {task}")
    if missing:
        raise UserError(
            f"These folders are missing: {', '.join(missing)}.\n"
            "Correct --data, or choose other --tasks."
        )


class TransferFolder:
    """Holds a folder for each encoder, which is named after its weights too, and the table."""

    def __init__(self, path: Path, data: Path, devices: int) -> None:
        self.path = path
        self.data = data
        self.devices = devices
        self.record_file = path / TRANSFER_RECORD_FILE
        self.table_file = path / TRANSFER_TABLE_FILE

    def run(self, encoders: list[str], tasks: list[str]) -> dict[str, TransferScores]:
        if self.table_file.exists() and not self.record_file.exists():
            raise UserError(
                f"{self.path} holds a {TRANSFER_TABLE_FILE} of its own. Choose another --work-dir."
            )
        results: dict[str, TransferScores] = {encoder: {} for encoder in encoders}
        with locked(self.path):
            record = self._read_record()
            jobs = self._plan(encoders, tasks, record)
            self._check_and_record(jobs, record)
            for job in jobs:
                if not (job.folder / TRANSFER_SCORES_FILE).exists():
                    self._run_job(job)
                results[job.encoder] |= read_json(job.folder / TRANSFER_SCORES_FILE)
                table = self._table(record)
                write_text(self.table_file, table)
        print(f"\n{table}\nTable: {self.table_file}")
        return results

    def _read_record(self) -> TransferRecord:
        if not self.record_file.exists():
            return TransferRecord(settings={}, encoders={})
        content = read_json(self.record_file)
        return TransferRecord(settings=content["settings"], encoders=content["encoders"])

    def _plan(
        self, encoders: list[str], tasks: list[str], record: TransferRecord
    ) -> list[TransferJob]:
        jobs = []
        encoder_folders = list(record.encoders)
        for encoder in encoders:
            weights = read_encoder(encoder)
            encoder_folders.append(_folder_name(encoder, weights, encoder_folders))
            source = encoder if public_name(encoder) or "://" in encoder else absolute(encoder)
            for task in tasks:
                folder = self.path / encoder_folders[-1] / task
                config = None
                if task in BENCHMARKS:
                    spec = weights.spec.as_standard()
                    config = benchmark_config(task, source, spec, self.data, self.devices)
                    config.work_dir = str(folder)
                    config.resume = True
                    config.custom_hooks = [{"type": "mmpretrain.ScoresHook", "task": task}]
                jobs.append(TransferJob(encoder, task, folder, config))
        return jobs

    def _check_and_record(self, jobs: list[TransferJob], record: TransferRecord) -> None:
        """Checks all the data before any training. It must be what earlier scores were of."""
        with_largest_batch = {job.task: job for job in sorted(jobs, key=_batch_size)}
        for task, job in with_largest_batch.items():
            print(f"Checking the data of {task}", flush=True)
            settings: Settings
            if job.config:
                images = _check_images(job.config, self.devices)
                settings = {f"the data of {task}": images, "--devices": self.devices}
            else:
                settings = {f"the data of {task}": _check_videos(self.data / DAVIS_FOLDER)}
            task_folders = [self.path / name / task for name in record.encoders]
            has_begun = any(any(folder.glob("*")) for folder in task_folders)
            if has_begun:
                check_unchanged(record.settings[task], settings, self.path)
            record.settings[task] = settings
        for job in jobs:
            record.encoders[job.folder.parent.name] = job.encoder
        write_json(self.record_file, record._asdict())

    def _run_job(self, job: TransferJob) -> None:
        print(f"\n{job.task} of {job.encoder}, in {job.folder}", flush=True)
        if job.config is None:
            _score_on_davis(job, self.data / DAVIS_FOLDER)
        else:
            config_file = job.folder.with_suffix(".py")
            write_text(config_file, config_text(job.config))
            train(config_file, self.devices)
        gc.collect()
        torch.cuda.empty_cache()  # the next job may run in other processes

    def _table(self, record: TransferRecord) -> str:
        """Returns all scores so far. A name that stood for several weights gets their folder's."""
        uses = Counter(record.encoders.values())
        rows = []
        for folder_name, encoder in record.encoders.items():
            label = f"{encoder} ({folder_name})" if uses[encoder] > 1 else encoder
            rows.append((label, _saved_scores(self.path / folder_name)))
        return markdown_table(rows)


def _folder_name(encoder: str, weights: EncoderWeights, earlier: list[str]) -> str:
    """Returns the folder of these weights. They keep an earlier one under any name."""
    spec = weights.spec
    # The same tensors give other features with other heads or another normalisation.
    how_used = torch.tensor([spec.heads, *spec.mean, *spec.std], dtype=torch.float64)
    digest = digest_of_state({**weights.state, "heads_and_normalisation": how_used})
    for name in earlier:
        if name.endswith(digest):
            return name
    last_parts = "/".join(Path(encoder).parts[-2:])
    label = re.sub(r"[^\w-]+", "-", last_parts).strip("-")[:LONGEST_LABEL]
    return f"{label}-{digest}"


def _batch_size(job: TransferJob) -> int:
    return job.config.train_dataloader.batch_size if job.config else 0


def _check_images(config: Config, devices: int) -> str:
    """Checks the data as the run would when it starts. Returns its size and digest."""
    require(config.default_scope)
    config = copy.deepcopy(config)
    splits = []
    with DefaultScope.overwrite_default_scope(config.default_scope):
        StrictRunner.complete(config)
        model = MODELS.build(config.model)
        for split in ("train", "val"):
            loader = config[f"{split}_dataloader"]
            dataset = StrictRunner.build_dataloader({**loader, "drop_last": False}, seed=0).dataset
            fewest = devices * loader.batch_size if loader.get("drop_last") else 1
            if len(dataset) < fewest:
                raise UserError(
                    f"{config.data_root} has {len(dataset):,} {split} images with labels, and the "
                    f"benchmark takes {fewest:,} images at once. Add more, or choose other --tasks."
                )
            check_labels(dataset, model, slice(None), is_training=split == "train")
            samples = map(dataset.get_data_info, range(len(dataset)))
            splits.append(f"{len(dataset):,} {split} images ({_digest(samples, config.data_root)})")
    return " and ".join(splits)


def _check_videos(root: Path) -> str:
    """Checks that each video has its first mask. Returns the size and digest of the data."""
    videos = list_videos(root, "val")
    for video in videos:
        first_mask(video)
    frames = [str(frame) for video in videos for frame in video.frames]
    return f"{len(frames):,} frames ({_digest(frames, str(root))})"


def _digest(samples: Iterable[object], root: str) -> str:
    """Identifies the names and labels of a data set, wherever its `root` is."""
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(str(sample).replace(root, "").encode(errors="surrogateescape"))
    return digest.hexdigest()[:8]


def _score_on_davis(job: TransferJob, root: Path) -> None:
    segment_videos(load_encoder(job.encoder).to(best_device()), root, job.folder)
    mean = score_results(job.folder, root)["J&F"]
    write_json(job.folder / TRANSFER_SCORES_FILE, {"davis": 100 * mean})


def _saved_scores(encoder_folder: Path) -> TransferScores:
    scores: TransferScores = {}
    for task in TRANSFER_TASKS:
        file = encoder_folder / task / TRANSFER_SCORES_FILE
        if file.exists():
            scores |= read_json(file)
    return scores
