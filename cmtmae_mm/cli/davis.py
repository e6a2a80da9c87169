"""davis and davis-score."""

from pathlib import Path
from typing import Any

from cmtmae_mm.cli.common import (
    ENCODER_HELP,
    add_command,
    add_json_flag,
    encoder_on_device,
    print_result,
)
from cmtmae_mm.evaluation.davis.run import segment_videos
from cmtmae_mm.evaluation.davis.scores import score_results

ROOT_HELP = "the folder that holds JPEGImages, Annotations and ImageSets"


def add_commands(commands: Any) -> None:
    propagating, scoring = add_command(commands, davis), add_command(commands, davis_score)
    propagating.add_argument("encoder", metavar="ENCODER", help=ENCODER_HELP)
    propagating.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    scoring.add_argument("results", type=Path, metavar="RESULTS", help="VIDEO/FRAME.png masks")
    for parser in (propagating, scoring):
        parser.add_argument("root", type=Path, metavar="DAVIS_ROOT", help=ROOT_HELP)
        parser.add_argument(
            "--split", default="val", help="a list in ImageSets/2017 (default: val)"
        )
        add_json_flag(parser)


def davis(encoder: str, root: Path, output: Path, split: str, as_json: bool) -> None:
    """Propagate each video's first mask, and score the result."""

    def compute() -> dict:
        segment_videos(encoder_on_device(encoder), root, output, split)
        return score_results(output, root, split)

    print_result(compute, as_json, _table)


def davis_score(results: Path, root: Path, split: str, as_json: bool) -> None:
    """Score a folder of masks as the DAVIS 2017 evaluator does."""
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
