"""k-NN and a linear classifier on frozen features."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmengine.evaluator import BaseMetric
from mmpretrain.registry import METRICS
from torch import Tensor

from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation.channels import channel_statistics
from cmtmae_mm.evaluation.features import Features, collect, stream_features
from cmtmae_mm.labels.class_folders import labels_of, shared_classes
from cmtmae_mm.models.encoder import Encoder

KNN_NEIGHBOURS = 20  # DINO's, like the temperature
KNN_TEMPERATURE = 0.07
L2_PENALTY = 1e-3
SCORES_AT_ONCE = 2**26  # similarities or logits, which bounds the memory


class LabelledFeatures(NamedTuple):
    features: Tensor
    labels: Tensor


class ClassScores(NamedTuple):
    images: int
    knn: float
    linear: float


class ProbeScores(NamedTuple):
    """Top-1 accuracy in percent."""

    knn: float
    linear: float
    majority: float  # of always answering with the commonest class of those that are scored
    balanced: float  # the linear classifier's mean over the classes
    per_class: dict[str, ClassScores]
    knn_standardised: float  # with each channel standardised over the training set
    seen: float  # the percentage of the scored images' area that the encoder saw

    def as_json(self) -> dict:
        per_class = {name: scores._asdict() for name, scores in self.per_class.items()}
        return self._asdict() | {"per_class": per_class}


def probe(encoder: Encoder, train: ImageFiles, val: ImageFiles) -> ProbeScores:
    """Fits both classifiers to the class folders of `train`, and scores them on those of `val`."""
    classes = shared_classes(train, val)
    train_features = collect(stream_features(encoder, train, label="Training images"))
    val_features = collect(stream_features(encoder, val, label="Scored images"))
    train_set = with_labels(train_features, classes)
    val_set = with_labels(val_features, classes)

    labels = val_set.labels
    knn_hits = knn_guesses(train_set, val_set) == labels
    linear_hits = linear_guesses(train_set, val_set) == labels
    per_class = {}
    for label, name in enumerate(classes):
        in_class = labels == label
        if in_class.any():
            per_class[name] = ClassScores(
                images=int(in_class.sum()),
                knn=_percent(knn_hits[in_class]),
                linear=_percent(linear_hits[in_class]),
            )
    commonest_label = labels.bincount().argmax()
    return ProbeScores(
        knn=_percent(knn_hits),
        linear=_percent(linear_hits),
        majority=_percent(labels == commonest_label),
        balanced=statistics.mean(scores.linear for scores in per_class.values()),
        per_class=per_class,
        knn_standardised=knn_accuracy(*standardised(train_set, val_set)),
        seen=100 * statistics.fmean(val_features.seen),
    )


def with_labels(features: Features, classes: list[str]) -> LabelledFeatures:
    """Labels each image with its class folder's index in `classes`."""
    labels = torch.tensor(labels_of(features.names, classes), device=features.values.device)
    return LabelledFeatures(features.values, labels)


def standardised(*sets: LabelledFeatures) -> list[LabelledFeatures]:
    """Standardises each channel of all the sets by its mean and deviation in the first."""
    mean, std = channel_statistics(sets[0].features)
    return [LabelledFeatures((features - mean) / std, labels) for features, labels in sets]


def _percent(hits: Tensor) -> float:
    return 100 * int(hits.sum()) / len(hits)


# k-NN.


def knn_accuracy(bank: LabelledFeatures, queries: LabelledFeatures | None = None) -> float:
    """Returns the percentage of `knn_guesses` that are right."""
    labels = bank.labels if queries is None else queries.labels
    return _percent(knn_guesses(bank, queries) == labels)


def knn_guesses(bank: LabelledFeatures, queries: LabelledFeatures | None = None) -> Tensor:
    """Returns each query's label by DINO's weighted vote of its nearest neighbours by cosine.

    Without queries, each image of the bank is classified by the others.
    """
    query_features = bank.features if queries is None else queries.features
    keys = F.normalize(bank.features, dim=1)
    classes = int(bank.labels.max()) + 1
    chunk_size = max(1, SCORES_AT_ONCE // len(keys))
    guesses = []
    for index, chunk in enumerate(query_features.split(chunk_size)):
        cosines = F.normalize(chunk, dim=1) @ keys.T
        if queries is None:  # no image is its own neighbour
            cosines.diagonal(offset=index * chunk_size).fill_(-torch.inf)
        nearest = cosines.topk(min(KNN_NEIGHBOURS, len(keys)))
        weights = (nearest.values / KNN_TEMPERATURE).exp()
        votes = weights.new_zeros(len(chunk), classes)
        votes.scatter_add_(1, bank.labels[nearest.indices], weights)
        guesses.append(votes.argmax(1))
    return torch.cat(guesses)


@METRICS.register_module()
class KNNAccuracy(BaseMetric):
    """Top-1 in percent, with each validation image classified by the others."""

    default_prefix = "knn"

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            if "gt_label" not in sample:
                raise UserError("KNNAccuracy needs a validation set with labels.")
            self.results.append((sample["features"].float().cpu(), int(sample["gt_label"])))

    def compute_metrics(self, results: list) -> dict[str, float]:
        features, labels = zip(*results, strict=True)
        return {"top1": knn_accuracy(LabelledFeatures(torch.stack(features), torch.tensor(labels)))}


# The linear classifier.


def linear_guesses(train: LabelledFeatures, val: LabelledFeatures) -> Tensor:
    """Returns each label of `val` by logistic regression on standardised features."""
    train, val = standardised(train, val)
    classes = int(train.labels.max()) + 1
    weight, bias = fit_logistic(train.features, train.labels, classes)
    return F.linear(val.features, weight, bias).argmax(1)


def fit_logistic(features: Tensor, targets: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Returns the weight and bias under an L2 penalty. `targets` are labels, or rows of 0 and 1."""
    criterion: Any = F.cross_entropy if targets.ndim == 1 else F.binary_cross_entropy_with_logits
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")
    chunk_size = max(1, SCORES_AT_ONCE // classes)
    chunks = list(zip(features.split(chunk_size), targets.split(chunk_size), strict=True))

    def objective() -> Tensor:
        optimizer.zero_grad()
        penalty = L2_PENALTY / 2 * weight.square().sum()
        penalty.backward()
        total = penalty.detach()
        for chunk_features, chunk_targets in chunks:
            logits = F.linear(chunk_features, weight, bias)
            loss = criterion(logits, chunk_targets, reduction="sum") / len(features)
            loss.backward()
            total = total + loss.detach()
        return total

    optimizer.step(objective)
    return weight.detach(), bias.detach()
