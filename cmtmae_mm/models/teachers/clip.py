"""CLIP's vision tower as a teacher."""

from collections.abc import Sequence
from pathlib import Path

from mmpretrain.registry import MODELS

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.teachers.pretrained import PretrainedTeacher
from cmtmae_mm.weights.downloads import repository_file
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.public import read_public, reading
from cmtmae_mm.weights.public.open_clip_form import OPEN_CLIP_CONFIG, SCHEMES, read_open_clip


@MODELS.register_module()
class CLIPTeacher(PretrainedTeacher):
    """
    Args:
        model_name: open_clip's architecture, for a tag or a file.
        pretrained: A tag, a hub repository, a folder or a file.
        quick_gelu: The activation. None follows the tag, the folder's config or a `-quickgelu`
            architecture; a bare file does not say, so it needs one of the two.
        mean, std: The normalisation of RGB in [0, 1], for a bare file.
    """

    def __init__(
        self,
        grid: Grid,
        model_name: str = "ViT-B-16",
        pretrained: str = "openai",
        quick_gelu: bool | None = None,
        features: str = "projection",
        scale: float = 1,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        from_blocks: Sequence[int] | None = None,
    ) -> None:
        if (mean is None) != (std is None):
            raise UserError("Give both target_generator.mean and .std, or neither.")
        if Path(pretrained).is_dir():
            pretrained = f"local-dir:{pretrained}"
        elif "/" in pretrained and ":" not in pretrained and not Path(pretrained).parent.exists():
            pretrained = f"hf-hub:{pretrained}"
        whole = pretrained.startswith(SCHEMES)
        name = pretrained if whole else f"{model_name}:{pretrained}"
        place = pretrained.partition(":")[2] if whole else pretrained
        with reading(f"the CLIP teacher {name}", online=not Path(place).exists()):
            other_form = whole and not repository_file(place, OPEN_CLIP_CONFIG)
            if other_form and repository_file(place, "config.json"):
                if quick_gelu is not None or mean:
                    raise UserError(f"{name} describes itself. Leave out quick_gelu, mean and std.")
                model = read_public(place)
            else:
                statistics = (mean, std) if mean and std else None
                model = read_open_clip(model_name, pretrained, quick_gelu, statistics)
        super().__init__(name, model, grid, features, scale, from_blocks)
