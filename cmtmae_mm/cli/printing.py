"""How the commands print their results."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout

from cmtmae_mm.doctor.installation import Finding
from cmtmae_mm.doctor.rehearsal import Rehearsal
from cmtmae_mm.runtime.devices import GIB


def print_result(
    compute: Callable[[], dict], as_json: bool, describe: Callable[[dict], str] | None = None
) -> None:
    """Prints a result and nothing else. Without `describe`, `compute` prints the plain one."""
    as_text = json.dumps if as_json else describe
    if as_text is None:
        compute()
        return
    with output_to_stderr():
        result = compute()
    print(as_text(result))


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Libraries log to standard output, and so do the processes of several devices."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def probe_table(scores: dict) -> str:
    width = max(len("Class"), *map(len, scores["per_class"]))
    lines = [
        f"k-NN top-1    {scores['knn']:.1f}%",
        f"Standardised  {scores['knn_standardised']:.1f}%  k-NN with equal channels",
        f"Linear top-1  {scores['linear']:.1f}%",
        f"Balanced      {scores['balanced']:.1f}%  the linear mean over the classes",
        f"Majority      {scores['majority']:.1f}%  always the commonest class of --val",
        f"Seen          {scores['seen']:.0f}%  of the images' area",
        "",
        f"{'Class':<{width}}{'Images':>8}{'k-NN':>8}{'Linear':>8}",
    ]
    for name, row in scores["per_class"].items():
        lines.append(f"{name:<{width}}{row['images']:>8,}{row['knn']:>7.1f}%{row['linear']:>7.1f}%")
    return "\n".join(lines)


def davis_table(scores: dict) -> str:
    overall = {name: scores[name] for name in scores if name not in ("objects", "compare")}
    width = max(len("Object"), *map(len, scores["objects"]))
    lines = [
        "".join(f"{name:>10}" for name in overall),
        "".join(f"{value:>10.3f}" for value in overall.values()),
        "",
        f"{'Object':<{width}}{'J':>8}{'F':>8}",
    ]
    for name, row in scores["objects"].items():
        lines.append(f"{name:<{width}}{row['J']:>8.3f}{row['F']:>8.3f}")
    if "compare" in scores:
        lines += ["", "The encoder of --compare:", davis_table(scores["compare"])]
    return "\n".join(lines)


def print_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        print(f"{finding.level:<8}{finding.text}", flush=True)


def rehearsal_findings(rehearsal: Rehearsal) -> Iterator[Finding]:
    for stage, trial in rehearsal.trials.items():
        yield Finding(
            "ok",
            f"Stage {stage}: {trial.images_per_second:,.1f} images/s in {trial.precision}, "
            f"{trial.step_size:,} a step, {trial.peak_bytes / GIB:.1f} GiB at most in a process. "
            f"The schedule's {rehearsal.images_seen:,.0f} images would take "
            f"{_duration(rehearsal.days(stage))}.",
        )
    if len(rehearsal.trials) > 1:
        days = rehearsal.days(1) + rehearsal.days(2)
        yield Finding("ok", f"Both stages, at that length each: {_duration(days)}.")
    for check in rehearsal.checks:
        yield Finding("ok" if check.passed else "problem", check.text)
    for note in rehearsal.notes:
        yield Finding("note", note)


def _duration(days: float) -> str:
    hours = 24 * days
    if days >= 1:
        return f"{days:,.1f} days"
    return f"{hours:.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"
