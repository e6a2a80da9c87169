"""Runs a model that was exported to ONNX, with only onnxruntime, numpy and Pillow.

Usage: python predict_onnx.py FOLDER PHOTO...
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile


def main(folder: Path, paths: list[str]) -> None:
    pipeline = json.loads((folder / "pipeline.json").read_bytes())
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    print(json.dumps({path: predict(session, pipeline, path) for path in paths}))


def predict(session: onnxruntime.InferenceSession, pipeline: dict, path: str) -> object:
    """Returns a photo's boxes, the name of its mask's file, or its classes' probabilities."""
    photo = read(path)
    images = prepare(photo, pipeline["input"])
    outputs = session.run(None, {"images": images})
    classes = pipeline["classes"]

    if pipeline["task"] == "detect":
        boxes, scores, labels = outputs
        height, width = images.shape[2:]
        scale_x, scale_y = photo.width / width, photo.height / height
        boxes = boxes * np.array([scale_x, scale_y, scale_x, scale_y])
        return [
            {"label": classes[label], "score": float(score), "box": box.tolist()}
            for box, score, label in zip(boxes, scores, labels, strict=True)
        ]
    logits = outputs[0][0]  # of the batch's one image
    if pipeline["task"] == "segment":
        mask_file = "_".join(Path(path).parts[-2:]) + ".mask.png"
        to_mask(logits, photo.size).save(mask_file)
        return mask_file
    odds = np.exp(logits.astype(float))
    is_softmax = pipeline["output"]["activation"] == "softmax"
    probabilities = odds / odds.sum() if is_softmax else odds / (1 + odds)
    return dict(zip(classes, probabilities.tolist(), strict=True))


def read(path: str) -> Image.Image:
    """Opens a photo upright, and refuses one of more than 8 bits."""
    photo = Image.open(path)
    # Pillow clips deep grey values, and opens deep colour ones as if they had 8 bits.
    is_deep_grey = photo.mode.startswith(("I", "F"))
    is_deep_png = photo.format == "PNG" and ";16" in str(photo.tile)
    tags = dict(photo.tag_v2) if isinstance(photo, TiffImageFile) else {}
    is_deep_tiff = max(tags.get(BITSPERSAMPLE, [1])) > 8
    if is_deep_grey or is_deep_png or is_deep_tiff:
        sys.exit(f"{path} is deeper than 8 bits. Convert it, or use `cmtmae predict --range`.")
    return ImageOps.exif_transpose(photo)


def prepare(photo: Image.Image, spec: dict) -> np.ndarray:
    """Returns the model's input, (1, 3, height, width), as pipeline.json describes it."""
    if spec["bands"] or spec["range"] or spec["tile"] or spec["crop_share"]:
        sys.exit("This model needs its bands, range, tiles or crop applied; see pipeline.json.")
    size = spec["width"], spec["height"]
    if spec["resize"] == "fit":  # the long side within the long one, and the short likewise
        scale = min(max(size) / max(photo.size), min(size) / min(photo.size))
        size = int(photo.width * scale + 0.5), int(photo.height * scale + 0.5)
    white = Image.new("RGBA", photo.size, "white")
    photo = Image.alpha_composite(white, photo.convert("RGBA")).convert("RGB")
    pixels = np.asarray(photo.resize(size, Image.Resampling.BICUBIC)) * spec["scale"]
    normalised = (pixels - spec["mean"]) / spec["std"]
    return normalised.transpose(2, 0, 1)[None].astype(np.float32)


def to_mask(logits: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """Returns the likeliest class of each pixel at this size, from a map for each class."""
    maps = [Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR) for plane in logits]
    return Image.fromarray(np.argmax(np.array(maps), 0).astype(np.uint8))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
