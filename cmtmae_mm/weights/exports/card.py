"""An export's model card: what it is, how it was made, how to load it and whose terms apply."""

from cmtmae_mm.version import __version__
from cmtmae_mm.weights.origin import Training
from cmtmae_mm.weights.spec import EncoderSpec

CARD_FILE = "README.md"
LOADING = {
    "timm": """import timm

model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))""",
    "transformers": """from transformers import AutoImageProcessor, AUTO_MODEL

model = AUTO_MODEL.from_pretrained(folder)
processor = AutoImageProcessor.from_pretrained(folder)""",
    "onnx": """import onnxruntime

# pipeline.json says how to make the input from an image, and what the outputs are.
model = onnxruntime.InferenceSession(f"{folder}/model.onnx")""",
}


def model_card(
    spec: EncoderSpec, to: str, task: str | None = None, size: tuple[int, int] | None = None
) -> str:
    """In Markdown, as the Hugging Face hub shows it. `task` and `size` are a fine-tuned model's."""
    height, width = size or spec.image_size
    vit = f"ViT of {spec.depth} blocks, width {spec.width} and patches of {spec.patch_size}"
    network = "timm backbone" if spec.is_timm else vit
    kind = f"model for `{task}`, on a" if task else "encoder: a"
    auto_model = "AutoModelForImageClassification" if task else "AutoModel"
    return f"""---
library_name: {to}
tags: [cmtmae_mm]
---

# An image {kind} {network}

It takes images of {height} x {width} px. cmtmae_mm {__version__} exported it.

## Loading

```python
folder = "."  # where these files are
{LOADING[to].replace("AUTO_MODEL", auto_model)}
```

## Pre-training

{_history(spec.origin)}

## Terms

{_terms(spec)} The terms of the training images apply too. The Apache-2.0 licence of
cmtmae_mm covers its code, and not these weights.
"""


def _history(origin: tuple[Training, ...]) -> str:
    if not origin:
        return "The encoder's file has no record of pre-training with cmtmae_mm."
    rows = [
        "| Recipe | Stage | Start | Teachers | Steps | Images | Version |",
        "| --- | --- | --- | --- | --- | --- | --- |",
    ]
    for number, each in enumerate(origin):
        start = each["start"] or ("the row above" if number else "random weights")
        teachers = ", ".join(each["teachers"]) or "none"
        rows.append(
            f"| {each['recipe'] or 'custom'} | {each['stage']} | {start} | {teachers} "
            f"| {each['steps']:,} | {each['images']:,} | {each['version']} |"
        )
    return "\n".join(rows)


def _terms(spec: EncoderSpec) -> str:
    sources = [name for each in spec.origin for name in (each["start"], *each["teachers"]) if name]
    if sources:
        names = ", ".join(dict.fromkeys(sources))
        return f"These weights began as or learnt from other models, whose terms apply: {names}."
    if spec.origin:
        return "No other model took part in pre-training."
    return "The terms of the model that these weights began as, and of any teacher, apply."
