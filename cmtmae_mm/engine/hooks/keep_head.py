"""Starts a model's head from a finished model's."""

from mmengine.hooks import Hook
from mmpretrain.registry import HOOKS
from torch import Tensor

from cmtmae_mm.downstream.tasks import task_of
from cmtmae_mm.engine.runner import StrictRunner
from cmtmae_mm.runtime.log import warn
from cmtmae_mm.weights.model_file import read_model

PYRAMID_LAYERS = tuple(f"backbone.pyramid.{part}." for part in ("stem", "stages", "widen"))


@HOOKS.register_module()
class KeepHeadHook(Hook):
    """Copies all but the encoder. The classes that both models have keep their rows, by name."""

    def __init__(self, model: str) -> None:
        self.source = model

    def before_train(self, runner: StrictRunner) -> None:
        if runner.iter:
            return
        old, classes = (
            read_model(self.source),
            list(runner.train_dataloader.dataset.metainfo["classes"]),
        )
        task = task_of(old.model)
        shares_boxes = old.model.get("roi_head", {}).get("bbox_head", {}).get("reg_class_agnostic")
        for name, tensor in runner.bare_model.state_dict().items():
            is_new_layer = not name.startswith("backbone.") or name.startswith(PYRAMID_LAYERS)
            if not is_new_layer:
                continue
            saved = old.state.get(name)
            is_shared = ".fc_reg." in name and shares_boxes
            by_class = task and name.rpartition(".")[0] in task.class_layers and not is_shared
            if saved is None or saved.shape[bool(by_class) :] != tensor.shape[bool(by_class) :]:
                warn(f"The head of {self.source} has other layers, so parts of it start afresh.")
            elif by_class:
                _copy_rows(saved, old.classes, tensor, classes, "fc_cls" in name)
            else:
                tensor.copy_(saved)


def _copy_rows(saved: Tensor, old: list, tensor: Tensor, new: list, has_background: bool) -> None:
    """A class may have several rows, and the background's come last."""
    old, new = ([*names, None] if has_background else names for names in (old, new))
    source, target = saved.unflatten(0, (len(old), -1)), tensor.unflatten(0, (len(new), -1))
    for row, name in enumerate(new):
        if name in old:
            target[row].copy_(source[old.index(name)])
