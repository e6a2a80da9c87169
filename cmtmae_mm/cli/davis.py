"""davis and davis-score."""

from pathlib import Path

from cmtmae_mm.cli.common import (
    encoder_on_device,
    print_result,
)
from cmtmae_mm.evaluation.davis.run import segment_videos
from cmtmae_mm.evaluation.davis.scores import score_results


def davis(encoder: str, root: Path, output: Path, split: str, as_json: bool) -> None:

    def compute() -> dict:
        segment_videos(encoder_on_device(encoder), root, output, split)
        return score_results(output, root, split)

    print_result(compute, as_json, _table)


def davis_score(results: Path, root: Path, split: str, as_json: bool) -> None:
    print_result(lambda: score_results(results, root, split), as_json, _table)


def _table(scores: dict) -> str:
    overall = {name: value for name, value in scores.items() if name != "objects"}
    width = max(len("Object"), *map(len, scores["objects"]))
    return "\n".join(
        [
            "".join(f"{name:>10}" for name in overall),
            "".join(f"{value:>10.3f}" for value in overall.values()),
            "",
            f"{'Object':<{width}}{'J':>8}{'F':>8}",
            *(f"{k:<{width}}{v['J']:>8.3f}{v['F']:>8.3f}" for k, v in scores["objects"].items()),
        ]
    )
