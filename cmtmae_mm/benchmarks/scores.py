"""The figures of the paper's table: saving a run's, and writing the table."""

import json
import re
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from cmtmae_mm.runtime.files import write_text

TransferScores = dict[str, float | None]  # in percent, under the keys of `TABLE_COLUMNS`

TRANSFER_SCORES_FILE = "scores.json"
TABLE_COLUMNS = {
    "linear": "Linear",
    "finetune": "Fine-tune",
    "box_ap": "COCO box AP",
    "mask_ap": "COCO mask AP",
    "miou": "ADE20K mIoU",
    "davis": "DAVIS J&F",
}
PAPER_SCORES: dict[str, TransferScores] = {
    "MAE ViT-B": dict(linear=68.0, finetune=83.6, box_ap=50.3, mask_ap=44.9, miou=46.1, davis=51.0),
    "CMT-MAE ViT-B": dict(
        linear=79.8, finetune=85.7, box_ap=52.8, mask_ap=45.7, miou=52.9, davis=57.6
    ),
    "CMT-MAE ViT-L": dict(finetune=87.2, davis=60.5),
}
TABLE_NOTE = (
    "The paper's rows are quoted from it, and are of the full ImageNet-1K, COCO, ADE20K and "
    "DAVIS 2017.\nThe others were measured on the given data."
)


@HOOKS.register_module()
class ScoresHook(Hook):
    """Saves the last validation's figures for this task of `cmtmae transfer`."""

    def __init__(self, task: str) -> None:
        self.task = task
        self._has_saved = False

    def after_val_epoch(self, runner: Runner, metrics: dict) -> None:
        if runner.iter < runner.max_iters:
            return
        self._has_saved = True
        if runner.rank == 0:
            scores = self._scores(runner, metrics)
            write_text(Path(runner.work_dir, TRANSFER_SCORES_FILE), json.dumps(scores))

    def after_train(self, runner: Runner) -> None:
        """Validates a run that was stopped after its last checkpoint, which resumes without."""
        if not self._has_saved:
            runner.val_loop.run()

    def _scores(self, runner: Runner, metrics: dict[str, Any]) -> TransferScores:
        if self.task == "segment":
            return {"miou": float(metrics["mIoU"])}
        if self.task == "detect":
            has_masks = "mask_head" in runner.cfg.model.roi_head
            return {
                "box_ap": _coco_ap(metrics, "bbox"),
                "mask_ap": _coco_ap(metrics, "segm") if has_masks else None,
            }
        return {self.task: float(metrics["accuracy/top1"])}


def _coco_ap(metrics: dict[str, Any], kind: str) -> float:
    share = metrics.get(f"coco/{kind}_mAP", 0)  # absent if the model detects nothing
    return round(100 * share, 1)


def markdown_table(measured: list[tuple[str, TransferScores]]) -> str:
    """Returns a row for each encoder's name and scores, with the paper's rows below them."""
    rows = [["Encoder", *TABLE_COLUMNS.values()], ["---"] * (1 + len(TABLE_COLUMNS))]
    for name, scores in measured:
        rows.append([_markdown_text(name), *_score_cells(scores)])
    for name, scores in PAPER_SCORES.items():
        rows.append([f"The paper's {name}", *_score_cells(scores)])
    lines = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"{lines}\n{TABLE_NOTE}\n"


def _score_cells(scores: TransferScores) -> list[str]:
    values = map(scores.get, TABLE_COLUMNS)
    return ["" if value is None else f"{value:.1f}" for value in values]


def _markdown_text(name: str) -> str:
    """Returns the name on one line, with Markdown's special characters escaped."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(name.splitlines()))
