"""mmengine moves the model to a Mac's GPU, where neither float64 nor our other tensors are.

Can go when mmengine lets a config choose the device.
"""

from mmengine.device import utils


def keep_off_mps() -> None:
    if utils.DEVICE == "mps":
        utils.DEVICE = "cpu"
