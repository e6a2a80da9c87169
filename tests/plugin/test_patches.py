"""What the import changes in mmengine leaves other people's models as they were."""

import json
import sys

from tests.support import run

# Trains, saves and loads through stock parts alone, before and after the import.
STOCK = """
import json, sys, tempfile, torch
from mmengine.config import config
from mmengine.model import BaseModel
from mmengine.runner import FlexibleRunner, Runner, load_checkpoint
from mmengine.visualization import LocalVisBackend

class Line(BaseModel):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc = torch.nn.Linear(2, 1)

    def forward(self, inputs, mode):
        return {"loss": self.fc(inputs).square().mean()}

def observe():
    seen = [hasattr(config, "open"), LocalVisBackend.add_image.__module__]
    data = torch.utils.data.DataLoader([{"inputs": torch.ones(2) * i} for i in range(4)], 2)
    for kind in (Runner, FlexibleRunner):
        runner = kind(
            Line(), work_dir=tempfile.mkdtemp(dir=sys.argv[1]), train_dataloader=data,
            train_cfg=dict(by_epoch=True, max_epochs=2), log_level="ERROR",
            optim_wrapper=dict(optimizer=dict(type="SGD", lr=0.1)),
        )
        model = runner.train()
        torch.save({"state_dict": model.state_dict(), "meta": {"a": 1}}, f"{sys.argv[1]}/line.pth")
        content = load_checkpoint(loaded := Line(), f"{sys.argv[1]}/line.pth")
        hooks = [type(hook).__name__ for hook in runner.hooks]
        seen += [hooks, loaded.fc.weight.tolist(), repr(content), content["state_dict"]._metadata]
    return seen

before = observe()
import cmtmae_mm
cmtmae_mm.engine.config.load_config("mae_vit-mini.py")
print(json.dumps([before, observe()]))
"""


def test_a_stock_model_trains_and_loads_alike_after_the_import(tmp_path):
    before, after = json.loads(run(sys.executable, "-c", STOCK, tmp_path).splitlines()[-1])
    assert after == before
    assert "CheckpointHook" in before[2]
