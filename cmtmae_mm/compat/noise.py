"""Silences OpenMMLab's warnings about its own internals, which no user can act on.

Can go when mmcv-lite imports quietly, and mmengine stops calling its own deprecated `FileClient`.
"""

import logging
import warnings

# How each message starts.
MMSEG_WARNINGS = (
    "For binary segmentation, we suggest",
    "``build_loss`` would",
    "The draw is False",
)
MMENGINE_LOG_LINES = (
    '"FileClient"',
    '"HardDiskBackend"',
    "The prefix is not set",
    "Since `metrics` is an",
)

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Fail to import ``MultiScaleDeformableAttention``")
    import mmcv.cnn.bricks.transformer  # noqa: F401

for message in MMSEG_WARNINGS:
    warnings.filterwarnings("ignore", message, module="mmseg")


def is_actionable(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(MMENGINE_LOG_LINES)
