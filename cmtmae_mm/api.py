"""The commands as functions. Bad input raises `UserError`."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from cmtmae_mm.benchmarks.transfer import transfer
from cmtmae_mm.data.in_memory import InMemory
from cmtmae_mm.data.ranges import files_for_training
from cmtmae_mm.data.sources.gather import Images
from cmtmae_mm.data.sources.photos import gather_photos
from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation import probes
from cmtmae_mm.evaluation.embed import standardised_on, warn_if_imbalanced
from cmtmae_mm.evaluation.features import collect, stream_features
from cmtmae_mm.finetuning.pipeline import finetune
from cmtmae_mm.finetuning.select import select_photos, selecting_size
from cmtmae_mm.image_options import BandsOption, ImageOptions, RangeOption
from cmtmae_mm.models.encoder import Encoder, load_encoder
from cmtmae_mm.pretraining.pipeline import pretrain
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.serve.evaluate import evaluate
from cmtmae_mm.serve.exporting import export
from cmtmae_mm.serve.predict import load_model, predict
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

SizeOption = int | Sequence[int] | None


def embed(
    encoder: str | Path | Encoder,
    images: Any,
    *,
    pool: str = "mean",
    standardise: Images | None = None,
    image_size: SizeOption = None,
    fit: str | None = None,
    exclude: Sequence[str] | None = None,
    bands: BandsOption = None,
    range: RangeOption = None,
) -> np.ndarray:
    """Returns a row of features for each image, in order. A damaged file is named in a warning.

    A folder's is left out, as by the command. In a list its row is NaN, so that the rest line up.

    Args:
        images: Any IMAGES, or one or several PIL images or arrays. An array is RGB or grey, as
            (height, width, 3) or (3, height, width), from 0 to 255 or as floats from 0 to 1.
        standardise: Any IMAGES, over which the channels are centred and made equally wide.
    """
    options = ImageOptions(bands, range, fit)
    encoder = encoder_on_device(encoder, image_size)
    if standardise is not None:
        encoder, options = standardised_encoder(encoder, standardise, pool, exclude, options)
    sources = gather_photos(images, exclude).sources() if exclude else images
    listed = InMemory(sources, encoder.spec.reading, options)
    numbers, features, _ = collect(stream_features(encoder, listed, pool))
    warn_if_imbalanced(features)
    if isinstance(images, str | PathLike):
        return features.cpu().numpy()
    rows = np.full((len(listed), *features.shape[1:]), np.nan, np.float32)
    rows[list(map(int, numbers))] = features.cpu().numpy()
    return rows


def probe(
    encoder: str | Path | Encoder,
    train: str | Path,
    val: str | Path,
    *,
    image_size: SizeOption = None,
    fit: str | None = None,
    exclude: Sequence[str] | None = None,
    bands: BandsOption = None,
    range: RangeOption = None,
) -> dict[str, Any]:
    """Does what `cmtmae probe` does, and returns what its `--json` prints."""
    options = ImageOptions(bands, range, fit)
    train_files = gather_photos(train, exclude)
    val_files = gather_photos(val, exclude)
    encoder = encoder_on_device(encoder, image_size)
    train_files = files_for_training(train_files, encoder.spec.reading, options)
    if train_files.note:
        print(train_files.summary())
    return probes.probe(encoder, train_files, val_files.read_with(train_files.reading)).as_json()


def select(
    encoder: str | Path | Encoder,
    images: Images,
    n: int,
    output: str | Path,
    *,
    labelled: str | Path | None = None,
    image_size: SizeOption = None,
    seed: int = 0,
    exclude: Sequence[str] | None = None,
    bands: BandsOption = None,
    range: RangeOption = None,
) -> list[Path]:
    """Does what `cmtmae select` does, and returns the photos that it chose."""
    options = ImageOptions(bands, range)
    files = gather_photos(images, exclude)
    has_chosen_size = image_size is not None or isinstance(encoder, Encoder)
    encoder = encoder_on_device(encoder, image_size)
    if not has_chosen_size:
        encoder = encoder_on_device(encoder, selecting_size(encoder.spec, len(files)))
    files = files_for_training(files, encoder.spec.reading, options)
    print(files.summary(), flush=True)
    labels = Path(labelled) if labelled else None
    return select_photos(encoder, files, n, Path(output).expanduser(), labels, seed)


def encoder_on_device(source: str | Path | Encoder, image_size: SizeOption = None) -> Encoder:
    """Loads an encoder on the GPU if there is one. An `Encoder` stays where it is."""
    if not isinstance(source, Encoder):
        return load_encoder(source, image_size).to(best_device())
    if image_size is None:
        return source
    weights = EncoderWeights(source.spec, source.backbone.state_dict())
    return Encoder(weights, image_size=image_size).to(source.normalise.mean.device)


def standardised_encoder(
    encoder: Encoder,
    images: Images,
    pool: str,
    exclude: Sequence[str] | None,
    options: ImageOptions,
) -> tuple[Encoder, ImageOptions]:
    """Returns the encoder standardised over `images`, and their reading, which others share."""
    paths = images if isinstance(images, list | tuple) else [images]
    if not all(isinstance(path, str | Path) for path in paths):
        raise UserError("`standardise` takes the folders or files to take statistics from.")
    reference = files_for_training(gather_photos(images, exclude), encoder.spec.reading, options)
    return standardised_on(encoder, reference, pool), reference.reading
