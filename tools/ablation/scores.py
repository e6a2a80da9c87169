"""An encoder's scores, image by image and object by object, from which the errors follow."""

import math
import statistics
from pathlib import Path

import torch
from torch import Tensor

from ablation.finetuning import finetuned_guesses
from ablation.split import Folders
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.evaluation.davis.propagation import segment_videos
from cmtmae_mm.evaluation.davis.scores import score_results
from cmtmae_mm.evaluation.features import collect, features_of, stream_features
from cmtmae_mm.evaluation.probes import (
    Labelled,
    knn_guesses,
    linear_guesses,
    standardised,
    with_labels,
)
from cmtmae_mm.labels.class_folders import shared_classes
from cmtmae_mm.models.encoder import Encoder

SHOTS, DRAWS = 5, 100

Samples = dict[str, list[float]]  # by score, in percent


def probe_samples(encoder: Encoder, data: Folders, limit: int | None) -> Samples:
    folders = find_images(data.train), find_images(data.val)
    classes = shared_classes(*folders)
    train, val = (
        with_labels(collect(stream_features(encoder, files.spread(limit or len(files)))), classes)
        for files in folders
    )
    hits = {
        "knn": knn_guesses(train, val) == val.labels,
        "knn_standardised": knn_guesses(*standardised(train, val)) == val.labels,
        "linear": linear_guesses(train, val) == val.labels,
        "few_shot": few_shot_hits(train, val),
    }
    return {name: (100 * each.double()).tolist() for name, each in hits.items()}


def few_shot_hits(train: Labelled, val: Labelled) -> Tensor:
    """The share of the draws in which each image is right. All encoders get the same draws."""
    generator, labels = torch.Generator().manual_seed(0), train.labels.cpu()
    members = [(labels == label).nonzero()[:, 0] for label in labels.unique()]
    hits = []
    for _ in range(DRAWS):
        drawn = [own[torch.randperm(len(own), generator=generator)[:SHOTS]] for own in members]
        few = Labelled(*(part[torch.cat(drawn)] for part in train))
        hits.append(linear_guesses(few, val) == val.labels)
    return torch.stack(hits).double().mean(0)


def finetuned_samples(encoder: Encoder, data: Folders, seed: int) -> Samples:
    """The pre-training photos are the labelled ones."""
    folders = find_images(data.pretrain), find_images(data.val)
    classes, size = shared_classes(*folders), encoder.spec.image_size
    train, val = (
        with_labels(collect(features_of(Tensor.float, files, size, "Photos")), classes)
        for files in folders
    )
    hits = finetuned_guesses(encoder, train, val, seed) == val.labels
    return {"finetuned": (100 * hits.double()).tolist()}


def davis_samples(encoder: Encoder, root: Path, output: Path, shrink: float) -> Samples:
    segment_videos(encoder, root, output, shrink=shrink)
    objects = score_results(output, root)["objects"].values()
    return {"davis": [50 * (each["J"] + each["F"]) for each in objects]}


def standard_error(values: list[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.inf
