"""What the tests of fine-tuned models share."""

import csv
import json

from tests.finetuning import labelled

TRAIN, VAL = labelled.scenes(12), labelled.scenes(4, seed=1)
WRITERS = {
    "classify": labelled.as_classes,
    "segment": labelled.as_masks,
    "detect": labelled.as_coco,
}
EPOCHS = {"classify": 12, "segment": 24, "detect": 16}
SCOPES = {"classify": "mmpretrain", "segment": "mmseg", "detect": "mmdet"}


def scores(root):
    return json.loads((root / "run/scores.json").read_text())


def read_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
