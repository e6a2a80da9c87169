import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import logsumexp

from cmtmae_mm.evaluation import health, probes
from cmtmae_mm.evaluation.probes import Labelled


def clusters(count):
    labels = torch.arange(count) % 3
    return Labelled((torch.eye(3, 5)[labels] + torch.randn(count, 5)) * torch.arange(1, 6), labels)


def vote(features, labels, query):
    cosines = torch.cosine_similarity(features, query[None]).tolist()
    votes = [0.0] * 3
    for cosine, label in sorted(zip(cosines, labels.tolist(), strict=True))[-20:]:
        votes[label] += np.exp(cosine / 0.07)
    return np.argmax(votes)


def test_knn_equals_a_plain_vote(monkeypatch):
    monkeypatch.setattr(probes, "SCORES_AT_ONCE", 700)
    bank, queries = clusters(100), clusters(50)
    right = [vote(*bank, query) == label for query, label in zip(*queries, strict=True)]
    assert probes.knn_accuracy(bank, queries) == pytest.approx(100 * np.mean(right))
    others = ~torch.eye(100, dtype=torch.bool)
    right = [
        vote(bank.features[o], bank.labels[o], q) == y
        for o, q, y in zip(others, *bank, strict=True)
    ]
    assert probes.knn_accuracy(bank) == pytest.approx(100 * np.mean(right))


def test_the_linear_probe_equals_scipys_fit(monkeypatch):
    monkeypatch.setattr(probes, "SCORES_AT_ONCE", 200)
    train, val = clusters(300), clusters(1000)
    x, labels = train.features.double().numpy(), train.labels.numpy()

    def logits(flat, features):
        return (features - x.mean(0)) / x.std(0) @ flat[3:].reshape(5, 3) + flat[:3]

    def objective(flat):
        scores = logits(flat, x)
        return (logsumexp(scores, 1) - scores[range(300), labels]).mean() + 5e-4 * (
            flat[3:] ** 2
        ).sum()

    guesses = logits(minimize(objective, np.zeros(18)).x, val.features.numpy()).argmax(1)
    expected = 100 * (guesses == val.labels.numpy()).mean()
    right = probes.linear_guesses(train, val) == val.labels
    assert 100 * float(right.double().mean()) == pytest.approx(expected, abs=0.3)


def test_spread_and_effective_rank():
    opposite = torch.cat([torch.eye(4, 9), -torch.eye(4, 9)])
    assert (health.spread(opposite), health.effective_rank(opposite)) == pytest.approx((1, 4))
    assert (health.spread(torch.ones(8, 9)), health.effective_rank(torch.ones(8, 9))) == (0, 1)
