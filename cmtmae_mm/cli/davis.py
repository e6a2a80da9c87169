"""davis and davis-score."""

from pathlib import Path

from cmtmae_mm.api import on_device
from cmtmae_mm.cli.printing import print_result
from cmtmae_mm.evaluation.davis.comparison import COMPARE_FOLDER, write_comparisons
from cmtmae_mm.evaluation.davis.propagation import segment_videos
from cmtmae_mm.evaluation.davis.scores import score_results


def davis(
    encoder: str, root: Path, output: Path, split: str, compare: str | None, as_json: bool
) -> None:
    def compute() -> dict:
        runs = [(encoder, output)]
        if compare is not None:
            runs.append((compare, output / COMPARE_FOLDER / "masks"))
        # A wrong second name is met before the first encoder's work.
        loaded = [on_device(name) for name, _ in runs]
        for each, (_, folder) in zip(loaded, runs, strict=True):
            segment_videos(each, root, folder, split)
        scores, *other = (score_results(folder, root, split) for _, folder in runs)
        if not other:
            return scores
        write_comparisons(root, split, runs, output / COMPARE_FOLDER)
        return scores | {"compare": other[0]}

    print_result(compute, as_json, _table)


def davis_score(results: Path, root: Path, split: str, as_json: bool) -> None:
    print_result(lambda: score_results(results, root, split), as_json, _table)


def _table(scores: dict) -> str:
    if other := scores.pop("compare", None):
        return f"{_table(scores)}\n\nThe encoder of --compare:\n{_table(other)}"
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
