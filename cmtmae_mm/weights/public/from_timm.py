"""Reads timm's models, by name, repository or folder."""

from typing import Any

from mmengine.utils import to_2tuple

from cmtmae_mm.weights.public.model import PublicModel, recorded_family


def is_timm_name(name: str) -> bool:
    import timm  # slow to import, like the other libraries of public weights

    return timm.is_model(name)


def read_timm(name: str, config: dict[str, Any]) -> PublicModel:
    """Reads a model. `config` is its repository's, and empty for a model that timm knows."""
    import timm

    network = timm.create_model(name, pretrained=True, num_classes=0)
    pretrained_cfg = network.pretrained_cfg
    if _was_trained_with_quick_gelu(pretrained_cfg):
        for block in getattr(network, "blocks", ()):
            block.mlp.act = timm.layers.get_act_layer("quick_gelu")()
    built_size = getattr(getattr(network, "patch_embed", None), "img_size", None)
    image_size = to_2tuple(built_size) if built_size else pretrained_cfg["input_size"][1:]
    return PublicModel(
        name=name.removeprefix("hf-hub:").removeprefix("local-dir:"),
        network=network,
        form="timm",
        mean=tuple(pretrained_cfg["mean"]),
        std=tuple(pretrained_cfg["std"]),
        image_size=tuple(image_size),
        antialias=True,
        family=recorded_family(config, default=nearest_family(network)),
        model_args=config.get("model_args"),
    )


def _was_trained_with_quick_gelu(pretrained_cfg: dict[str, Any]) -> bool:
    """Reads timm's notes, since it builds OpenAI's CLIP with plain GELU all the same."""
    import timm

    release = f"{pretrained_cfg.get('architecture')}.{pretrained_cfg.get('tag')}"
    if release not in timm.list_pretrained():
        return False
    return "quickgelu" in str(timm.get_pretrained_cfg(release).notes).lower()


def nearest_family(network: Any) -> str:
    """Returns the model type of transformers that is nearest to a timm ViT."""
    names = {name for name, _ in network.named_parameters()}
    if "cls_token" not in names:
        return "siglip"
    if "norm_pre.weight" in names:
        return "clip"
    if "reg_token" in names:
        return "dinov2_with_registers"
    if "blocks.0.ls1.gamma" in names:
        return "dinov2"
    return "vit"
