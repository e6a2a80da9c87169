"""timm's models, by name, repository or folder."""

from typing import Any

from mmengine.utils import to_2tuple

from cmtmae_mm import migrations
from cmtmae_mm.weights.public.model import PublicModel


def is_timm_name(name: str) -> bool:
    import timm  # slow to import, like the other libraries of public weights

    return timm.is_model(name)


def read_timm(name: str, config: dict[str, Any]) -> PublicModel:
    import timm

    network = timm.create_model(name, pretrained=True, num_classes=0)
    inputs = network.pretrained_cfg
    # timm builds OpenAI's CLIP with plain GELU, and only notes that it should not.
    release = f"{inputs.get('architecture')}.{inputs.get('tag')}"
    known = release in timm.list_pretrained() and timm.get_pretrained_cfg(release).notes
    if "quickgelu" in str(known).lower():
        for block in getattr(network, "blocks", ()):
            block.mlp.act = timm.layers.get_act_layer("quick_gelu")()
    size = getattr(getattr(network, "patch_embed", None), "img_size", None)
    return PublicModel(
        name.removeprefix("hf-hub:").removeprefix("local-dir:"),
        network,
        "timm",
        tuple(inputs["mean"]),
        tuple(inputs["std"]),
        tuple(to_2tuple(size) if size else inputs["input_size"][1:]),
        antialias=True,
        family=config.get(
            "cmtmae_family",
            None if migrations.is_export_without_family(config) else family_of(network),
        ),
        model_args=config.get("model_args"),
    )


def family_of(network: Any) -> str:
    """The model type of transformers that is nearest to a timm ViT."""
    names = [name for name, _ in network.named_parameters()]
    if "cls_token" not in names:
        return "siglip"
    if "norm_pre.weight" in names:
        return "clip"
    if "reg_token" in names:
        return "dinov2_with_registers"
    return "dinov2" if "blocks.0.ls1.gamma" in names else "vit"
