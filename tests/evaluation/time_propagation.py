"""Times propagation against the dense reference: python -m tests.evaluation.time_propagation"""

import statistics
import timeit

import torch

from cmtmae_mm.evaluation.davis.propagation import propagate
from tests.evaluation.dense import propagate_densely

if __name__ == "__main__":
    features = torch.nn.functional.normalize(torch.randn(30, 30, 52, 768), dim=-1)  # ViT-B, 480p
    labels = torch.rand(30, 52, 4)

    def seconds(method):
        return timeit.timeit(lambda: list(method(features, labels)), number=1)

    ratios = [seconds(propagate_densely) / seconds(propagate) for _ in range(3)]
    print(f"{statistics.median(ratios):.1f}x faster ({min(ratios):.1f} to {max(ratios):.1f})")
