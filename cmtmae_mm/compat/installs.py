"""Finds OpenMMLab distributions that are missing or overwrite each other, without importing them.

Can go when each import name has one distribution.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata, util

from cmtmae_mm.errors import UserError

# The distributions that install each import name.
PROVIDERS = {
    "mmengine": ("mmengine", "mmengine-lite", "onedl-mmengine"),
    "mmcv": ("mmcv", "mmcv-lite", "mmcv-full", "onedl-mmcv"),
    "mmpretrain": ("mmpretrain", "onedl-mmpretrain"),
    "mmdet": ("mmdet", "onedl-mmdetection"),
    "mmseg": ("mmsegmentation", "onedl-mmsegmentation"),
}
EXTRAS = {"mmdet": "det", "mmseg": "seg"}  # our extra that installs each optional import name


def installed(*distributions: str) -> dict[str, str]:
    """Returns the version of each of these distributions that is present."""
    versions = {}
    for name in distributions:
        for distribution in metadata.distributions(name=name):
            versions[name] = distribution.version
    return versions


def require(scope: str | None) -> None:
    """Refuses a config's scope, such as mmdet, if its package is not installed."""
    if scope in EXTRAS and not util.find_spec(scope):
        raise UserError(f"This needs {scope}. In the checkout: pip install -e '.[{EXTRAS[scope]}]'")


def clashes() -> list[str]:
    """Returns one sentence, with its fix, for each import name that has several providers."""
    sentences = []
    for module, providers in PROVIDERS.items():
        rivals = installed(*providers)
        if len(rivals) > 1:
            sentences.append(
                f"{' and '.join(rivals)} both provide `{module}`: "
                f"run `pip uninstall {' '.join(rivals)}`, then install one of them."
            )
    return sentences


@contextmanager
def explain_import_failure() -> Iterator[None]:
    """Has a failed import name its fix, since a broken stack also breaks `cmtmae doctor`."""
    try:
        yield
    except (ImportError, AssertionError, AttributeError) as error:
        fixes = clashes()
        if "libGL" in str(error):
            fixes.append("OpenCV needs system libraries: `apt-get install libgl1 libglib2.0-0`.")
        if not fixes:
            raise
        raise ImportError(" ".join(fixes)) from error
