import pytest
import torch

import cmtmae_mm
from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.tasks import TASKS
from cmtmae_mm.weights.encoder_file import write_encoder
from cmtmae_mm.weights.spec import EncoderWeights
from tests.finetuning.tuning import EPOCHS, SCOPES, TRAIN, VAL, WRITERS
from tests.support import ARCH


@pytest.fixture(scope="session", autouse=True)
def narrow_heads():
    """At their full width, the heads for boxes and masks would take most of a tiny run's time."""
    with pytest.MonkeyPatch.context() as patch:
        for task in (TASKS["segment"], TASKS["detect"]):
            patch.setattr(task, "on_cpu", task.on_cpu._replace(head_width=32))
        yield


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """With DINOv2's patch size and LayerScale, and a normalisation that is not ImageNet's."""
    torch.manual_seed(0)
    vit = CMTMAEViT(ARCH | {"layer_scale": True, "num_layers": 4}, 56, 14)
    path = tmp_path_factory.mktemp("encoder") / "tiny.safetensors"
    write_encoder(path, EncoderWeights(vit.spec((0.5, 0.4, 0.3), (0.2,) * 3), vit.state_dict()))
    return path


@pytest.fixture(scope="session")
def tuned(encoder, tmp_path_factory):
    """Gives a task's folder, with `train`, `val` and the finished `run`."""
    folders = {}

    def get(task):
        pytest.importorskip(SCOPES[task])
        if task not in folders:
            root = tmp_path_factory.mktemp(task)
            sets = WRITERS[task](root / "train", TRAIN), WRITERS[task](root / "val", VAL)
            options = dict(epochs=EPOCHS[task], batch_size=2, image_size=(56, 70))
            cmtmae_mm.finetune(task, encoder, *sets, work_dir=root / "run", **options)
            folders[task] = root
        return folders[task]

    return get
