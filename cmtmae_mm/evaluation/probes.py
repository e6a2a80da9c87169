"""k-NN and a linear classifier on frozen features."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cmtmae_mm.data.labels.class_folders import labels_of, shared_classes
from cmtmae_mm.data.sources.folders import ImageFiles
from cmtmae_mm.evaluation.features import collect, stream_features
from cmtmae_mm.models.encoder import Encoder

NEIGHBOURS = 20
TEMPERATURE = 0.07
L2_PENALTY = 1e-3
SCORES_AT_ONCE = 2**26


class Labelled(NamedTuple):
    features: Tensor
    labels: Tensor


class ProbeScores(NamedTuple):
    """Top-1 accuracy in percent."""

    knn: float
    linear: float


def probe(encoder: Encoder, train: ImageFiles, val: ImageFiles) -> ProbeScores:
    classes, sets = shared_classes(train, val), []
    for files in (train, val):
        names, values = collect(stream_features(encoder, files))
        sets.append(Labelled(values, torch.tensor(labels_of(names, classes), device=values.device)))
    return ProbeScores(knn_accuracy(*sets), linear_accuracy(*sets))


def knn_accuracy(bank: Labelled, queries: Labelled | None = None) -> float:
    """DINO's weighted vote of the nearest by cosine. Without queries, each image asks the rest."""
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
    return _percent(torch.cat(guesses), asked.labels)


def linear_accuracy(train: Labelled, val: Labelled) -> float:
    """L2-penalised logistic regression on standardised features, fitted by L-BFGS."""
    mean, std = train.features.mean(0), train.features.std(0, correction=0) + 1e-6
    features, classes = (train.features - mean) / std, int(train.labels.max()) + 1
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")
    size = max(1, SCORES_AT_ONCE // classes)

    def objective() -> Tensor:
        optimizer.zero_grad()
        total = L2_PENALTY / 2 * weight.square().sum()
        total.backward()
        for chunk, labels in zip(features.split(size), train.labels.split(size), strict=True):
            loss = F.cross_entropy(F.linear(chunk, weight, bias), labels, reduction="sum")
            (loss / len(features)).backward()
            total = total.detach() + loss.detach() / len(features)
        return total

    optimizer.step(objective)
    return _percent(F.linear((val.features - mean) / std, weight, bias).argmax(1), val.labels)


def _percent(guesses: Tensor, labels: Tensor) -> float:
    return 100 * int((guesses == labels).sum()) / len(labels)
