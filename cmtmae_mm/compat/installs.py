"""Find OpenMMLab distributions that overwrite each other's files, without importing them.

Can go when each import name has one distribution.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata, util

from cmtmae_mm.errors import UserError

PROVIDERS = {
    "mmengine": ("mmengine", "mmengine-lite", "onedl-mmengine"),
    "mmcv": ("mmcv", "mmcv-lite", "mmcv-full", "onedl-mmcv"),
    "mmpretrain": ("mmpretrain", "onedl-mmpretrain"),
    "mmdet": ("mmdet", "onedl-mmdetection"),
    "mmseg": ("mmsegmentation", "onedl-mmsegmentation"),
}
EXTRAS = {"mmdet": "det", "mmseg": "seg"}


def installed(*distributions: str) -> dict[str, str]:
    """The version of each of these distributions that is present."""
    return {
        name: found.version for name in distributions for found in metadata.distributions(name=name)
    }


def require(scope: str | None) -> None:
    if scope in EXTRAS and not util.find_spec(scope):
        raise UserError(f"This needs {scope}. In the checkout: pip install -e '.[{EXTRAS[scope]}]'")


def clashes() -> list[str]:
    """One sentence, with its fix, for each import name that has several providers."""
    found = {module: installed(*names) for module, names in PROVIDERS.items()}
    return [
        f"{' and '.join(names)} both provide `{module}`: "
        f"run `pip uninstall {' '.join(names)}`, then install one of them."
        for module, names in found.items()
        if len(names) > 1
    ]


@contextmanager
def explain_import_failure() -> Iterator[None]:
    """A broken stack also breaks `cmtmae doctor`, so the import itself names the fix."""
    try:
        yield
    except (ImportError, AssertionError, AttributeError) as error:
        fixes = clashes()
        if "libGL" in str(error):
            fixes.append("OpenCV needs system libraries: `apt-get install libgl1 libglib2.0-0`.")
        if not fixes:
            raise
        raise ImportError(" ".join(fixes)) from error
