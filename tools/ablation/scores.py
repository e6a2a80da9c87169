"""An encoder's scores, image by image and object by object, from which the errors follow."""

import copy
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablation.folder import Folders, Samples
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.data.sources.folders import find_images
from cmtmae_mm.evaluation.davis.propagation import segment_videos
from cmtmae_mm.evaluation.davis.scores import score_results
from cmtmae_mm.evaluation.features import collect, features_of, stream_features
from cmtmae_mm.evaluation.probes import (
    LabelledFeatures,
    knn_guesses,
    linear_guesses,
    standardised,
    with_labels,
)
from cmtmae_mm.labels.class_folders import shared_classes
from cmtmae_mm.models.encoder import Encoder

SHOTS, DRAWS = 5, 100  # of the few-shot probe: the labels of a class, and how often they are drawn
# Every arm gets the same short fine-tuning.
EPOCHS, BATCH = 4, 32
LEARNING_RATE, HEAD_LEARNING_RATE = 3e-4, 10 * 3e-4


def probe_samples(encoder: Encoder, data: Folders, limit: int | None) -> Samples:
    """Scores the frozen features with each probe, on at most `limit` images of each folder."""
    train_files, val_files = find_images(data.train), find_images(data.val)
    classes = shared_classes(train_files, val_files)

    def labelled_features(files: ImageFiles) -> LabelledFeatures:
        batches = stream_features(encoder, files.spread(limit or len(files)))
        return with_labels(collect(batches), classes)

    train, val = labelled_features(train_files), labelled_features(val_files)
    return {
        "knn": _in_percent(knn_guesses(train, val) == val.labels),
        "knn_standardised": _in_percent(knn_guesses(*standardised(train, val)) == val.labels),
        "linear": _in_percent(linear_guesses(train, val) == val.labels),
        "few_shot": _in_percent(few_shot_hits(train, val)),
    }


def few_shot_hits(train: LabelledFeatures, val: LabelledFeatures) -> Tensor:
    """Returns the share of the draws in which each image is right. All encoders get the same."""
    generator = torch.Generator().manual_seed(0)
    labels = train.labels.cpu()
    rows_by_class = [(labels == label).nonzero()[:, 0] for label in labels.unique()]
    hits = []
    for _ in range(DRAWS):
        shuffled = [rows[torch.randperm(len(rows), generator=generator)] for rows in rows_by_class]
        drawn = torch.cat([rows[:SHOTS] for rows in shuffled])
        few = LabelledFeatures(train.features[drawn], train.labels[drawn])
        hits.append(linear_guesses(few, val) == val.labels)
    return torch.stack(hits).double().mean(0)


def davis_samples(encoder: Encoder, root: Path, output: Path, shrink: float) -> Samples:
    """Returns each object's mean of J and F."""
    segment_videos(encoder, root, output, shrink=shrink)
    objects = score_results(output, root)["objects"].values()
    return {"davis": [50 * (scores["J"] + scores["F"]) for scores in objects]}


def finetuned_samples(encoder: Encoder, data: Folders, seed: int) -> Samples:
    """Scores the encoder after fine-tuning it on the labels of the pre-training photos."""
    train_files, val_files = find_images(data.pretrain), find_images(data.val)
    classes = shared_classes(train_files, val_files)

    def labelled_pixels(files: ImageFiles) -> LabelledFeatures:
        batches = features_of(Tensor.float, files, encoder.spec.image_size, "Photos")
        return with_labels(collect(batches), classes)

    train, val = labelled_pixels(train_files), labelled_pixels(val_files)
    return {"finetuned": _in_percent(finetuned_guesses(encoder, train, val, seed) == val.labels)}


def finetuned_guesses(
    encoder: Encoder, train: LabelledFeatures, val: LabelledFeatures, seed: int
) -> Tensor:
    """Fine-tunes a copy of the encoder on `train`'s pixels, and returns its classes for `val`'s."""
    torch.manual_seed(seed)
    photos, labels = train
    device = encoder.normalise.mean.device
    model = _ProbedEncoder(encoder, classes=int(labels.max()) + 1).to(device).train()
    groups = [{"params": model.encoder.parameters()}, {"params": model.head.parameters()}]
    optimiser = torch.optim.AdamW(groups, weight_decay=0.05)
    steps_an_epoch = math.ceil(len(labels) / BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, max_lr=[LEARNING_RATE, HEAD_LEARNING_RATE], total_steps=EPOCHS * steps_an_epoch
    )
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(labels)).tensor_split(steps_an_epoch):
            is_mirrored = torch.rand(len(rows), 1, 1, 1) < 0.5
            batch = torch.where(is_mirrored, photos[rows].flip(-1), photos[rows])
            F.cross_entropy(model(batch), labels[rows].to(device)).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
    model.eval()
    with torch.no_grad():
        return torch.cat([model(batch).argmax(1).cpu() for batch in val.features.split(BATCH)])


class _ProbedEncoder(nn.Module):
    """A linear head on the standardised mean of the patch tokens, as the linear probe has."""

    def __init__(self, encoder: Encoder, classes: int) -> None:
        super().__init__()
        width = encoder.spec.width
        self.encoder = copy.deepcopy(encoder)
        self.head = nn.Sequential(nn.BatchNorm1d(width, affine=False), nn.Linear(width, classes))

    def forward(self, photos: Tensor) -> Tensor:
        normalise = self.encoder.normalise
        tokens = self.encoder(normalise(photos.to(normalise.mean.device)))
        patches = tokens[:, self.encoder.spec.variant.prefix_tokens :]
        return self.head(patches.mean(1))


def _in_percent(hits: Tensor) -> list[float]:
    return (100 * hits.double()).tolist()
