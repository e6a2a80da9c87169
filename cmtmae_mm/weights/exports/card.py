"""An export's model card: what it is, how it was made, how to load it and whose terms apply."""

from cmtmae_mm.version import __version__
from cmtmae_mm.weights.origin import Training
from cmtmae_mm.weights.spec import EncoderSpec

CARD_FILE = "README.md"
LOADING_CODE = {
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
    """Returns the card in Markdown, as the Hugging Face hub shows it.

    Args:
        task, size: The task and the input size of a fine-tuned model.
    """
    height, width = size or spec.image_size
    if spec.student and spec.is_timm:
        network = f"`{spec.student['options']['model_name']}` from timm"
    else:
        network = f"ViT of {spec.depth} blocks, width {spec.width} and patches of {spec.patch_size}"
    if task:
        title = f"An image model for `{task}`, on a {network}"
        auto_model = "AutoModelForImageClassification"
        sources = "training images, and of any teacher in fine-tuning,"
    else:
        title = f"An image encoder: a {network}"
        auto_model = "AutoModel"
        sources = "training images"
    loading_code = LOADING_CODE[to].replace("AUTO_MODEL", auto_model)
    return f"""---
library_name: {to}
tags: [cmtmae_mm]
---

# {title}

It takes images of {height} x {width} px. cmtmae_mm {__version__} exported it.

## Loading

```python
folder = "."  # where these files are
{loading_code}
```

## Pre-training

{_origin_table(spec.origin)}

## Terms

{_terms(spec)} The terms of the {sources} apply too.
The Apache-2.0 licence of cmtmae_mm covers its code, and not these weights.
"""


def _origin_table(origin: tuple[Training, ...]) -> str:
    if not origin:
        return "The encoder's file has no record of pre-training with cmtmae_mm."
    rows = [
        "| Recipe | Stage | Start | Teachers | Steps | Images | Version |",
        "| --- | --- | --- | --- | --- | --- | --- |",
    ]
    for index, training in enumerate(origin):
        recipe = training["recipe"] or "custom"
        start = training["start"] or ("the row above" if index else "random weights")
        teachers = ", ".join(training["teachers"]) or "none"
        rows.append(
            f"| {recipe} | {training['stage']} | {start} | {teachers} "
            f"| {training['steps']:,} | {training['images']:,} | {training['version']} |"
        )
    return "\n".join(rows)


def _terms(spec: EncoderSpec) -> str:
    if not spec.start and not spec.origin:
        return "The terms of the model that these weights began as, and of any teacher, apply."
    models = [spec.start] if spec.start else []
    for training in spec.origin:
        if training["start"]:
            models.append(training["start"])
        models += training["teachers"]
    if not models:
        return "No other model took part in pre-training."
    names = ", ".join(dict.fromkeys(models))
    return f"These weights began as or learnt from other models, whose terms apply: {names}."
