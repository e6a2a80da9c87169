"""The probes against plain implementations, and the signs of a collapse."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import logsumexp

from cmtmae_mm.evaluation import health, probes
from cmtmae_mm.evaluation.probes import LabelledFeatures


def clusters(count):
    labels = torch.arange(count) % 3
    return LabelledFeatures(
        (torch.eye(3, 5)[labels] + torch.randn(count, 5)) * torch.arange(1, 6), labels
    )


def vote(features, labels, query):
    cosines = torch.cosine_similarity(features, query[None]).tolist()
    votes = [0.0] * 3
    for cosine, label in sorted(zip(cosines, labels.tolist(), strict=True))[-20:]:
        votes[label] += np.exp(cosine / 0.07)
    return np.argmax(votes)


def test_knn_equals_a_plain_vote(monkeypatch):
    monkeypatch.setattr(probes, "SCORES_AT_ONCE", 700)
    bank, queries = clusters(100), clusters(50)
    hits = [vote(*bank, query) == label for query, label in zip(*queries, strict=True)]
    assert probes.knn_accuracy(bank, queries) == pytest.approx(100 * np.mean(hits))


def test_knn_without_queries_leaves_each_image_out(monkeypatch):
    monkeypatch.setattr(probes, "SCORES_AT_ONCE", 700)
    features, labels = clusters(100)
    hits = []
    for index in range(100):
        others = torch.arange(100) != index
        hits.append(vote(features[others], labels[others], features[index]) == labels[index])
    assert probes.knn_accuracy(LabelledFeatures(features, labels)) == pytest.approx(
        100 * np.mean(hits)
    )


def test_the_linear_probe_equals_scipys_fit(monkeypatch):
    monkeypatch.setattr(probes, "SCORES_AT_ONCE", 200)
    train, val = clusters(300), clusters(1000)
    train_features = train.features.double().numpy()
    mean, std = train_features.mean(0), train_features.std(0)

    def logits(parameters, features):
        bias, weight = parameters[:3], parameters[3:].reshape(5, 3)
        return (features - mean) / std @ weight + bias

    def objective(parameters):
        scores = logits(parameters, train_features)
        cross_entropy = logsumexp(scores, 1) - scores[range(300), train.labels.numpy()]
        return cross_entropy.mean() + 5e-4 * (parameters[3:] ** 2).sum()

    fitted = minimize(objective, np.zeros(18)).x
    guesses = logits(fitted, val.features.numpy()).argmax(1)
    expected = 100 * (guesses == val.labels.numpy()).mean()
    hits = probes.linear_guesses(train, val) == val.labels
    assert 100 * float(hits.double().mean()) == pytest.approx(expected, abs=0.3)


def test_spread_and_effective_rank():
    opposite = torch.cat([torch.eye(4, 9), -torch.eye(4, 9)])
    assert (health.spread(opposite), health.effective_rank(opposite)) == pytest.approx((1, 4))
    assert (health.spread(torch.ones(8, 9)), health.effective_rank(torch.ones(8, 9))) == (0, 1)
