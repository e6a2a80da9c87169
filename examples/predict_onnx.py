"""python predict_onnx.py FOLDER PHOTO... needs only onnxruntime, numpy and Pillow."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, TiffImageFile


def read(path: str) -> Image.Image:
    photo = Image.open(path)
    # Pillow clips deep grey values, and opens deep colour ones as if they had 8 bits.
    is_deep_png = photo.format == "PNG" and ";16" in str(photo.tile)
    tags = dict(photo.tag_v2) if isinstance(photo, TiffImageFile) else {}
    is_deep_tiff = max(tags.get(BITSPERSAMPLE, [1])) > 8
    if is_deep_png or is_deep_tiff or photo.mode[0] in "IF":
        sys.exit(f"{path} is deeper than 8 bits. Convert it, or use `cmtmae predict --range`.")
    return ImageOps.exif_transpose(photo)


def prepare(photo: Image.Image, spec: dict) -> np.ndarray:
    if spec["bands"] or spec["range"] or spec["tile"] or spec["crop_share"]:
        sys.exit("This model needs its bands, range, tiles or crop applied; see pipeline.json.")
    size = spec["width"], spec["height"]
    if spec["resize"] == "fit":  # the long side within the long one, and the short likewise
        share = min(max(size) / max(photo.size), min(size) / min(photo.size))
        size = int(photo.width * share + 0.5), int(photo.height * share + 0.5)
    white = Image.new("RGBA", photo.size, "white")
    photo = Image.alpha_composite(white, photo.convert("RGBA")).convert("RGB")
    pixels = np.asarray(photo.resize(size, Image.Resampling.BICUBIC)) * spec["scale"]
    return ((pixels - spec["mean"]) / spec["std"]).transpose(2, 0, 1)[None].astype(np.float32)


def answer(session: onnxruntime.InferenceSession, pipeline: dict, path: str) -> object:
    photo, names = read(path), pipeline["classes"]
    images = prepare(photo, pipeline["input"])
    first, *rest = session.run(None, {"images": images})
    if pipeline["task"] == "detect":
        boxes = first * np.tile(np.divide(photo.size, images.shape[:1:-1]), 2)
        found = zip(boxes.tolist(), *rest, strict=True)
        return [{"label": names[n], "score": float(s), "box": box} for box, s, n in found]
    if pipeline["task"] == "segment":
        planes = [
            Image.fromarray(p).resize(photo.size, Image.Resampling.BILINEAR) for p in first[0]
        ]
        mask = "_".join(Path(path).parts[-2:]) + ".mask.png"
        Image.fromarray(np.argmax(np.array(planes), 0).astype(np.uint8)).save(mask)
        return mask
    odds = np.exp(first[0].astype(float))
    total = odds.sum() if pipeline["output"]["activation"] == "softmax" else 1 + odds
    return dict(zip(names, (odds / total).tolist(), strict=True))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    pipeline = json.loads((folder / "pipeline.json").read_bytes())
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    print(json.dumps({path: answer(session, pipeline, path) for path in sys.argv[2:]}))
