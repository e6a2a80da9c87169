"""The claims, each as one arm that should beat another, and whether the seeds bear them out."""

import math
import statistics
from typing import NamedTuple

from scipy import stats

from ablation.arms import ARMS, stage1_owner
from ablation.folder import Results, Samples

CONFIDENCE = 0.95


class Claim(NamedTuple):
    """A claim holds if the arm `better` beats the arm `worse`."""

    text: str
    better: str
    worse: str


CLAIMS = (
    Claim("CMT-MAE beats MAE", "both", "pixel-mae"),
    Claim("Collaborative targets help alone", "targets-only", "pixel-mae"),
    Claim("Collaborative masking helps alone", "masking-only", "pixel-mae"),
    Claim("The targets add to the masking", "both", "masking-only"),
    Claim("The masking adds to the targets", "both", "targets-only"),
    Claim("The momentum encoder adds to the teacher", "both", "alpha-0"),
    Claim("The teacher adds to the momentum encoder", "both", "alpha-1"),
    Claim("Ours: keep the attended patches visible", "both", "hide-attended"),
    Claim("Ours: a loss on the visible tokens helps", "visible-loss", "both"),
    Claim("MILAN's decoder and loss help", "all-tokens", "both"),
    Claim("Adapting beats the download", "adapt", "download"),
    Claim("Adapting beats centring alone", "adapt", "download-centred"),
    Claim("When adapting, the momentum encoder adds to the teacher", "adapt", "adapt-alpha-0"),
    Claim("When adapting, attention masking beats a random mask", "adapt", "adapt-random-mask"),
    Claim("Continuing MAE with CMT-MAE helps", "from-mae", "mae-download"),
    Claim("It helps more than continuing with pixels", "from-mae", "from-mae-pixels"),
    Claim("The momentum encoder adds to the teacher", "from-mae", "from-mae-alpha-0"),
    Claim("The masking adds to the targets", "from-mae", "from-mae-random-mask"),
    Claim("Centring helps when adapting", "adapt", "adapt-uncentred"),
    Claim("Centring the teacher's targets helps", "last-block", "uncentred"),
    Claim("The teacher's middle blocks help", "constant-alpha", "last-block"),
    Claim("Its late blocks help", "late-blocks", "last-block"),
    Claim("Its early blocks help", "early-blocks", "last-block"),
    Claim("Its features before the projection help", "before-projection", "last-block"),
    Claim("A teacher at a larger size helps", "larger-teacher", "last-block"),
    Claim("DINOv2 as a second teacher helps", "with-dinov2", "last-block"),
    Claim("Scaling the teacher's channels helps", "scaled", "last-block"),
    Claim("It helps if the teacher has outlier channels", "mae-teacher-scaled", "mae-teacher"),
    Claim("Hiding half of the patches helps", "half-hidden", "last-block"),
    Claim("Hiding a quarter of the patches helps", "quarter-hidden", "last-block"),
    Claim("One decoder block does better than two", "one-decoder-block", "last-block"),
    Claim("The teacher's map beats a random mask", "last-block", "last-block-random-mask"),
    Claim("A map without outliers beats a random mask", "no-outliers", "last-block-random-mask"),
    Claim("Masks in blocks beat a random mask", "block-mask", "last-block-random-mask"),
    Claim("The momentum encoder adds to the last block", "last-block", "last-block-alpha-0"),
    Claim("It adds to the middle blocks at a constant alpha", "constant-alpha", "alpha-0"),
    Claim("It adds with a rising alpha", "rising-alpha", "alpha-0"),
    Claim("It adds with an instance norm", "instance-norm", "alpha-0"),
    Claim("It adds if its head is fitted first", "head-first", "alpha-0"),
    Claim("It adds with a quick momentum", "quick-momentum", "alpha-0"),
    Claim("Its first blocks add", "first-blocks", "alpha-0"),
    Claim("Its map alone adds", "map-only", "alpha-0"),
    Claim("It adds in stages four times as long", "long", "long-alpha-0"),
    Claim("It adds with fresh crops", "fresh-crops", "fresh-crops-alpha-0"),
    Claim("It adds to a student that starts strong", "strong-start", "strong-start-alpha-0"),
    Claim("It adds under a weaker teacher", "weak-teacher", "weak-teacher-alpha-0"),
)


class Difference(NamedTuple):
    """How far one arm leads another in a score."""

    points: float
    margin: float  # half the confidence interval; infinite until an arm has two seeds

    @property
    def verdict(self) -> str:
        if abs(self.points) <= self.margin:
            return "within noise"
        return "holds" if self.points > 0 else "fails"


def difference(results: Results, claim: Claim, score: str) -> Difference:
    """Returns a t interval, from the variance between seeds.

    That variance is pooled over the arms that train a stage 1 of their own.
    """
    by_seed = {arm: [run[score] for run in runs if score in run] for arm, runs in results.items()}
    better, worse = by_seed[claim.better], by_seed[claim.worse]
    points = statistics.mean(better) - statistics.mean(worse)
    pooled = [values for arm, values in by_seed.items() if _is_independent(arm) and len(values) > 1]
    if not pooled:
        return Difference(points, math.inf)
    freedom = sum(len(values) - 1 for values in pooled)
    squares = sum((len(values) - 1) * statistics.variance(values) for values in pooled)
    error = math.sqrt(squares / freedom * (1 / len(better) + 1 / len(worse)))
    return Difference(points, error * _t_factor(freedom))


def paired_difference(samples: dict[str, Samples], claim: Claim, score: str) -> Difference:
    """Returns a t interval over the images or objects that both arms were scored on."""
    better, worse = samples[claim.better][score], samples[claim.worse][score]
    gains = [first - second for first, second in zip(better, worse, strict=True)]
    freedom = max(1, len(gains) - 1)
    return Difference(statistics.fmean(gains), standard_error(gains) * _t_factor(freedom))


def standard_error(values: list[float]) -> float:
    """Returns the standard error of the mean, which is infinite for a single value."""
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.inf


def _is_independent(arm: str) -> bool:
    return ARMS[arm].training.stages > 0 and stage1_owner(arm) == arm


def _t_factor(freedom: int) -> float:
    return float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom))
