"""What the tests of fine-tuned models share."""

import csv
import json

import timm
from safetensors.torch import save_file

from tests.finetuning import labelled
from tests.support import perturb

TRAIN, VAL = labelled.scenes(12), labelled.scenes(4, seed=1)
WRITERS = {
    "classify": labelled.as_classes,
    "segment": labelled.as_masks,
    "detect": labelled.as_coco,
}
EPOCHS = {"classify": 12, "segment": 24, "detect": 16}
SCOPES = {"classify": "mmpretrain", "segment": "mmseg", "detect": "mmdet"}


def save_timm(folder, architecture, **model_args):
    """Returns the network, which it saves as the hub has it."""
    network = perturb(timm.create_model(architecture, **model_args), 0.01).eval()
    save_file(network.state_dict(), folder / "model.safetensors")
    config = dict(architecture=architecture, pretrained_cfg=network.pretrained_cfg)
    (folder / "config.json").write_text(json.dumps(config | {"model_args": model_args}))
    return network.requires_grad_(False)


def scores(root):
    return json.loads((root / "run/scores.json").read_text())


def read_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
