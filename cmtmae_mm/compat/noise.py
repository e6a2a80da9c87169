"""Silence OpenMMLab's warnings about its own internals, which no user can act on.

Can go when mmcv-lite imports quietly, and mmengine stops calling its own deprecated `FileClient`.
"""

import logging
import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Fail to import ``MultiScaleDeformableAttention``")
    import mmcv.cnn.bricks.transformer  # noqa: F401

for advice in ("For binary segmentation, we suggest", "``build_loss`` would", "The draw is False"):
    warnings.filterwarnings("ignore", advice, module="mmseg")


def is_actionable(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(
        ('"FileClient"', '"HardDiskBackend"', "The prefix is not set", "Since `metrics` is an")
    )
