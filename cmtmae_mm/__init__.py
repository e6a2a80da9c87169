"""CMT-MAE for OpenMMLab. Importing the package registers its components with mmpretrain."""

import sys
from contextlib import redirect_stdout
from importlib.util import find_spec

from cmtmae_mm.compat.installs import EXTRAS, explain_import_failure
from cmtmae_mm.runtime.collector import collector_paused

# The OneDL forks print as they are imported, which would spoil `--json`.
with explain_import_failure(), redirect_stdout(sys.stderr), collector_paused():
    from cmtmae_mm.compat import multimodal, noise  # noqa: F401  (before mmpretrain.models)

    # isort: split
    from mmpretrain.apis import ModelHub

    from cmtmae_mm.api import (
        embed,
        evaluate,
        export,
        finetune,
        load_model,
        predict,
        pretrain,
        probe,
        select,
        transfer,
    )
    from cmtmae_mm.components import register_components
    from cmtmae_mm.engine.config import CONFIGS
    from cmtmae_mm.errors import UserError
    from cmtmae_mm.models.encoder import load_encoder
    from cmtmae_mm.patches import apply_patches
    from cmtmae_mm.version import __version__

    if any(map(find_spec, EXTRAS)):  # their modules cannot be imported without mmcv's operators
        from cmtmae_mm.compat import mmcv_ops  # noqa: F401
    register_components()

apply_patches()
ModelHub.register_model_index(CONFIGS / "model-index.yml")

__all__ = [
    "UserError",
    "__version__",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "load_encoder",
    "load_model",
    "predict",
    "pretrain",
    "probe",
    "select",
    "transfer",
]
