"""The commands as functions. Bad input raises `UserError`."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from cmtmae_mm.benchmarks.transfer import transfer
from cmtmae_mm.data.in_memory import InMemory
from cmtmae_mm.data.ranges import reading_for_model, with_reading
from cmtmae_mm.data.sources.gather import Images
from cmtmae_mm.data.sources.photos import gather_photos
from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation import probes
from cmtmae_mm.evaluation.embed import standardised_on, warn_if_imbalanced
from cmtmae_mm.evaluation.features import collect, stream_features
from cmtmae_mm.finetuning.pipeline import finetune
from cmtmae_mm.finetuning.select import select_photos, selecting_size
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.models.encoder import Encoder, load_encoder
from cmtmae_mm.pretraining.pipeline import pretrain
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.serve.evaluate import evaluate
from cmtmae_mm.serve.exporting import export_model
from cmtmae_mm.serve.model import load_model
from cmtmae_mm.serve.predict import write_predictions
from cmtmae_mm.serve.predictor import Predictor
from cmtmae_mm.tasks import task_of
from cmtmae_mm.tasks.scores import Threshold
from cmtmae_mm.tasks.tiles import Tile
from cmtmae_mm.weights.exports import export_encoder
from cmtmae_mm.weights.model_file import find_model, read_model
from cmtmae_mm.weights.spec import EncoderWeights

__all__ = [
    "embed",
    "evaluate",
    "export",
    "finetune",
    "load_model",
    "predict",
    "pretrain",
    "probe",
    "select",
    "transfer",
]

Size = int | Sequence[int] | None
Patterns = Sequence[str] | None
Bands = Sequence[int] | str | None
Range = Sequence[float] | None


def embed(
    encoder: str | Path | Encoder,
    images: Any,
    *,
    pool: str = "mean",
    standardise: Images | None = None,
    image_size: Size = None,
    fit: str | None = None,
    exclude: Patterns = None,
    bands: Bands = None,
    range: Range = None,
) -> np.ndarray:
    """One row for each image, in order. A damaged file is named in a warning.

    A folder's is left out, as by the command. In a list its row is NaN, so that the rest line up.

    Args:
        images: Any IMAGES, or one or several PIL images or arrays. An array is RGB or grey, as
            (height, width, 3) or (3, height, width), from 0 to 255 or as floats from 0 to 1.
        standardise: Any IMAGES, over which the channels are centred and made equally wide.
    """
    given = ImageOptions.of(locals())
    loaded, given = prepare_embedding(encoder, pool, standardise, image_size, exclude, given)
    is_one_source = isinstance(images, str | PathLike)
    sources = gather_photos(images, exclude).sources() if exclude else images
    listed = InMemory(sources, loaded.spec.reading, given)
    names, values, _ = collect(stream_features(loaded, listed, pool))
    warn_if_imbalanced(values)
    if is_one_source:
        return values.cpu().numpy()
    rows = np.full((len(listed), *values.shape[1:]), np.nan, np.float32)
    rows[list(map(int, names))] = values.cpu().numpy()
    return rows


def prepare_embedding(
    encoder: str | Path | Encoder,
    pool: str,
    standardise: Images | None,
    image_size: Size,
    exclude: Patterns,
    given: ImageOptions,
) -> tuple[Encoder, ImageOptions]:
    """A range that is found in the images of `standardise` holds for the others too."""
    loaded = on_device(encoder, image_size)
    if standardise is None:
        return loaded, given
    paths = standardise if isinstance(standardise, list | tuple) else [standardise]
    if not all(isinstance(path, str | Path) for path in paths):
        raise UserError("`standardise` takes the folders or files to take statistics from.")
    reference = with_reading(gather_photos(standardise, exclude), loaded.spec.reading, given)
    return standardised_on(loaded, reference, pool), reference.reading


def probe(
    encoder: str | Path | Encoder,
    train: str | Path,
    val: str | Path,
    *,
    image_size: Size = None,
    fit: str | None = None,
    exclude: Patterns = None,
    bands: Bands = None,
    range: Range = None,
) -> dict[str, Any]:
    """Returns what `cmtmae probe --json` prints."""
    given = ImageOptions.of(locals())
    first, second = gather_photos(train, exclude), gather_photos(val, exclude)
    loaded = on_device(encoder, image_size)
    if (first := with_reading(first, loaded.spec.reading, given)).note:
        print(first.summary())
    return probes.probe(loaded, first, second.read_with(first.reading)).as_json()


def predict(
    model: str | Path,
    images: Images,
    output: str | Path,
    *,
    show: bool = False,
    threshold: Threshold = None,
    probabilities: bool = False,
    tile: Tile = None,
    exclude: Patterns = None,
    bands: Bands = None,
    range: Range = None,
) -> Path:
    """Returns the file or folder in `output` that holds the predictions."""
    given, saved = ImageOptions.of(locals()), read_model(model)
    predictor = Predictor(saved, tile=tile, threshold=threshold)
    if probabilities and predictor.task.is_dense:
        raise UserError("--probabilities is for a classifier. This model takes --threshold.")
    files = gather_photos(images, exclude)
    predictor.reading = reading_for_model(list(files.sources()), saved.reading, given)
    predictor.task.keeps_scores = probabilities
    print(files.summary())
    return write_predictions(predictor.on_device(), files, Path(output), show)


def select(
    encoder: str | Path | Encoder,
    images: Images,
    n: int,
    output: str | Path,
    *,
    labelled: str | Path | None = None,
    image_size: Size = None,
    seed: int = 0,
    exclude: Patterns = None,
    bands: Bands = None,
    range: Range = None,
) -> list[Path]:
    """Does what `cmtmae select` does, and returns the photos that it chose."""
    given, files = ImageOptions.of(locals()), gather_photos(images, exclude)
    loaded = on_device(encoder, image_size)
    if image_size is None and not isinstance(encoder, Encoder):
        loaded = on_device(loaded, selecting_size(loaded.spec, len(files)))
    files = with_reading(files, loaded.spec.reading, given)
    print(files.summary(), flush=True)
    return select_photos(loaded, files, n, Path(output), Path(labelled) if labelled else None, seed)


def export(
    source: str | Path | Encoder, to: str, output: str | Path, *, encoder_only: bool = False
) -> float:
    """Of an ENCODER or a MODEL. Returns the largest difference from the original's outputs."""
    if isinstance(source, Encoder):
        source = Encoder(EncoderWeights(source.spec, source.backbone.state_dict()))  # on the CPU
        return export_encoder(source, to, Path(output))
    if not encoder_only and (model := find_model(source)) and task_of(model.model):
        return export_model(model, to, Path(output))
    return export_encoder(load_encoder(source), to, Path(output))


def on_device(source: str | Path | Encoder, image_size: Size = None) -> Encoder:
    """An `Encoder` stays where it is."""
    if not isinstance(source, Encoder):
        return load_encoder(source, image_size).to(best_device())
    if image_size is None:
        return source
    weights = EncoderWeights(source.spec, source.backbone.state_dict())
    return Encoder(weights, image_size=image_size).to(source.normalise.mean.device)
