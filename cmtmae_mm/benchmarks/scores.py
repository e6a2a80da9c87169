"""The figures of the paper's table: saving a run's, and writing the table."""

import json
import re
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from cmtmae_mm.runtime.files import write_text

Scores = dict[str, float | None]  # in percent

SCORES_FILE = "scores.json"
HEADINGS = {
    "linear": "Linear",
    "finetune": "Fine-tune",
    "box_ap": "COCO box AP",
    "mask_ap": "COCO mask AP",
    "miou": "ADE20K mIoU",
    "davis": "DAVIS J&F",
}
PAPER: dict[str, Scores] = {
    "MAE ViT-B": dict(zip(HEADINGS, (68.0, 83.6, 50.3, 44.9, 46.1, 51.0), strict=True)),
    "CMT-MAE ViT-B": dict(zip(HEADINGS, (79.8, 85.7, 52.8, 45.7, 52.9, 57.6), strict=True)),
    "CMT-MAE ViT-L": {"finetune": 87.2, "davis": 60.5},
}


@HOOKS.register_module()
class ScoresHook(Hook):
    """Saves the last validation's figures for this task of `cmtmae transfer`."""

    def __init__(self, task: str) -> None:
        self.task, self._has_saved = task, False

    def after_val_epoch(self, runner: Runner, metrics: dict) -> None:
        if runner.iter < runner.max_iters:
            return
        self._has_saved = True
        if runner.rank == 0:
            write_text(
                Path(runner.work_dir, SCORES_FILE), json.dumps(self._scores(runner, metrics))
            )

    def after_train(self, runner: Runner) -> None:
        """A run that was stopped after its last checkpoint resumes without a validation."""
        if not self._has_saved:
            runner.val_loop.run()

    def _scores(self, runner: Runner, metrics: dict[str, Any]) -> Scores:
        if self.task == "segment":
            return {"miou": float(metrics["mIoU"])}
        if self.task != "detect":
            return {self.task: float(metrics["accuracy/top1"])}
        # mmdet gives no figure for a model that detects nothing.
        box, mask = (round(100 * metrics.get(f"coco/{k}_mAP", 0), 1) for k in ("bbox", "segm"))
        return {
            "box_ap": box,
            "mask_ap": mask if "mask_head" in runner.cfg.model.roi_head else None,
        }


def table(ours: list[tuple[str, Scores]]) -> str:
    """In Markdown, with the paper's rows below ours."""
    named = [(_as_text(name), scores) for name, scores in ours]
    quoted = [(f"The paper's {name}", scores) for name, scores in PAPER.items()]
    rows = [["Encoder", *HEADINGS.values()], ["---"] * (1 + len(HEADINGS))]
    for name, scores in (*named, *quoted):
        values = (scores.get(key) for key in HEADINGS)
        rows.append([name, *("" if value is None else f"{value:.1f}" for value in values)])
    lines = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return (
        f"{lines}\nThe paper's rows are quoted from it, and are of the full ImageNet-1K, COCO, "
        "ADE20K and DAVIS 2017.\nThe others were measured on the given data.\n"
    )


def _as_text(name: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(name.splitlines()))
