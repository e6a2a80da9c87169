"""Keeps a model on the CPU of a Mac.

mmengine would move it to the GPU, which has no float64 and holds none of our other tensors. Can go
when mmengine lets a config choose the device.
"""

from mmengine.device import utils


def keep_off_mps() -> None:
    if utils.DEVICE == "mps":
        utils.DEVICE = "cpu"
