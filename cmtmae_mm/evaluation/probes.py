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

NEIGHBOURS = 20
TEMPERATURE = 0.07
L2_PENALTY = 1e-3
SCORES_AT_ONCE = 2**26


class Labelled(NamedTuple):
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
    seen: float  # of the area of the images that are scored

    def as_json(self) -> dict:
        per_class = {name: scores._asdict() for name, scores in self.per_class.items()}
        return self._asdict() | {"per_class": per_class}


def probe(encoder: Encoder, train: ImageFiles, val: ImageFiles) -> ProbeScores:
    classes = shared_classes(train, val)
    named = {"Training images": train, "Scored images": val}
    features = [collect(stream_features(encoder, own, label=name)) for name, own in named.items()]
    sets = [with_labels(each, classes) for each in features]
    guesses, labels = (knn_guesses(*sets), linear_guesses(*sets)), sets[1].labels
    per_class = {
        name: ClassScores(int(own.sum()), *(_percent(g[own], labels[own]) for g in guesses))
        for index, name in enumerate(classes)
        if (own := labels == index).any()
    }
    return ProbeScores(
        knn=_percent(guesses[0], labels),
        linear=_percent(guesses[1], labels),
        majority=_percent(labels.bincount().argmax(), labels),
        balanced=statistics.mean(scores.linear for scores in per_class.values()),
        per_class=per_class,
        knn_standardised=knn_accuracy(*standardised(*sets)),
        seen=100 * statistics.fmean(features[1].seen),
    )


def with_labels(features: Features, classes: list[str]) -> Labelled:
    names, values, _ = features
    return Labelled(values, torch.tensor(labels_of(names, classes), device=values.device))


def standardised(*sets: Labelled) -> list[Labelled]:
    """Each channel by its mean and deviation in the first set."""
    mean, std = channel_statistics(sets[0].features)
    return [Labelled((features - mean) / std, labels) for features, labels in sets]


def knn_accuracy(bank: Labelled, queries: Labelled | None = None) -> float:
    return _percent(knn_guesses(bank, queries), (queries or bank).labels)


def knn_guesses(bank: Labelled, queries: Labelled | None = None) -> Tensor:
    """DINO's weighted vote of the nearest by cosine. Without queries, it is leave-one-out."""
    asked, keys = queries or bank, F.normalize(bank.features, dim=1)
    classes, guesses = int(bank.labels.max()) + 1, []
    size = max(1, SCORES_AT_ONCE // len(keys))
    for index, chunk in enumerate(asked.features.split(size)):
        similarity = F.normalize(chunk, dim=1) @ keys.T
        if queries is None:
            similarity.diagonal(index * size).fill_(-torch.inf)
        nearest, which = similarity.topk(min(NEIGHBOURS, len(keys)))
        votes = nearest.new_zeros(len(chunk), classes)
        guesses.append(
            votes.scatter_add(1, bank.labels[which], (nearest / TEMPERATURE).exp()).argmax(1)
        )
    return torch.cat(guesses)


def linear_guesses(train: Labelled, val: Labelled) -> Tensor:
    """Of logistic regression on standardised features."""
    train, val = standardised(train, val)
    return F.linear(val.features, *fit_logistic(*train, int(train.labels.max()) + 1)).argmax(1)


def fit_logistic(features: Tensor, targets: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The weight and bias, under an L2 penalty. `targets` are labels, or rows of 0 and 1."""
    criterion: Any = F.cross_entropy if targets.ndim == 1 else F.binary_cross_entropy_with_logits
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")
    size = max(1, SCORES_AT_ONCE // classes)

    def objective() -> Tensor:
        optimizer.zero_grad()
        total = L2_PENALTY / 2 * weight.square().sum()
        total.backward()
        for chunk, labels in zip(features.split(size), targets.split(size), strict=True):
            loss = criterion(F.linear(chunk, weight, bias), labels, reduction="sum")
            (loss / len(features)).backward()
            total = total.detach() + loss.detach() / len(features)
        return total

    optimizer.step(objective)
    return weight.detach(), bias.detach()


def _percent(guesses: Tensor, labels: Tensor) -> float:
    return 100 * int((guesses == labels).sum()) / len(labels)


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
        return {"top1": knn_accuracy(Labelled(torch.stack(features), torch.tensor(labels)))}
