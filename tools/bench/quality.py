"""Time to quality: whole commands, start-up and teacher included, as k-NN against minutes.

A run is a contender's name with any options, such as `fast --epochs 3`. Another release is run only
through its `cmtmae pretrain` command, so it need share no module with this one.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure

from cmtmae_mm import export, load_encoder
from cmtmae_mm.runtime.files import write_json

CONTENDERS = ("fast", "paper", "released", "lightly")
RUNS = ("fast --epochs 1", "fast --epochs 2", "fast --epochs 3", "fast", "lightly --epochs 14")
CMTMAE = (sys.executable, "-m", "cmtmae_mm")
FIND_LIGHTLY = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('lightly_train'))"

Results = dict[str, dict[str, float]]  # each run's `minutes`, `knn` and `linear`


class Point(NamedTuple):
    minutes: float
    knn: float


def contender_of(run: str) -> str:
    return run.partition(" ")[0]


def measure(arguments: Namespace) -> dict[str, Any]:
    """Makes the runs that the work folder has no result of. One that was cut short starts again."""
    work_dir = arguments.work_dir.resolve()
    data = [str(folder.resolve()) for folder in arguments.quality]
    results_file = work_dir / "quality.json"
    results: Results = {}
    if results_file.exists():
        saved = json.loads(results_file.read_bytes())
        if saved["data"] != data:
            sys.exit(f"Error: {results_file} is of other images. Choose another --work-dir.")
        results = saved["runs"]

    train, val = data
    for run in arguments.runs:
        if run in results:
            continue
        obstacle = _obstacle_to(contender_of(run), arguments)
        if obstacle:
            print(f"Skipping {run!r}: {obstacle}.", file=sys.stderr)
            continue
        results[run] = _train_and_probe(run, train, val, work_dir / "quality-run", arguments)
        write_json(results_file, {"data": data, "runs": results})

    _plot(results, work_dir / "quality.png")
    over_release = speedup_over("released", results)
    return {
        "data": data,
        "runs": results,
        "speedup": speedup_over("lightly", results),
        "time_ratio": 1 / over_release if over_release else None,
    }


def _obstacle_to(contender: str, arguments: Namespace) -> str | None:
    if contender == "released" and not arguments.released:
        return "it needs --released CHECKOUT"
    if contender == "lightly" and subprocess.call([arguments.peer_python, "-c", FIND_LIGHTLY]):
        return "lightly-train is not installed; see --peer-python"
    return None


def _train_and_probe(
    run: str, train: str, val: str, folder: Path, arguments: Namespace
) -> dict[str, float]:
    command = _training_command(run, train, folder, arguments.peer_python)
    environment = dict(os.environ)
    if contender_of(run) == "released":
        environment["PYTHONPATH"] = str(arguments.released.resolve())
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)

    started = time.perf_counter()
    # In the current folder, `python -m` might find this checkout before the release.
    subprocess.run(command, check=True, stdout=sys.stderr, env=environment, cwd=folder)
    minutes = (time.perf_counter() - started) / 60

    probe = [*CMTMAE, "probe", str(folder), "--train", train, "--val", val, "--json"]
    scores = json.loads(subprocess.check_output(probe))
    shutil.rmtree(folder)
    return {"minutes": minutes, "knn": scores["knn"], "linear": scores["linear"]}


def _training_command(run: str, images: str, folder: Path, peer_python: str) -> list[str]:
    contender, *options = shlex.split(run)
    if not torch.cuda.is_available() and "--precision" not in options:
        options += ["--precision", "fp32"]  # the same for every contender
    if contender == "lightly":
        script = Path(__file__).with_name("peer.py")
        teacher = _peer_teacher(folder.parent)
        return [peer_python, str(script), images, str(teacher), str(folder), *options]
    if contender != "released":  # which takes its own default
        options += ["--recipe", contender]
    return [*CMTMAE, "pretrain", images, "--work-dir", str(folder), *options]


def _peer_teacher(work_dir: Path) -> Path:
    """Returns our default teacher in timm's form, at the peer's image size."""
    folder = work_dir / "peer-teacher"
    if not folder.exists():
        export(load_encoder("facebook/dinov2-small", 112), "timm", folder)
    return folder


def speedup_over(contender: str, results: Results) -> float | None:
    """Returns the minutes of that contender's best run, over those of `fast` for the same k-NN."""
    theirs = [result for run, result in results.items() if contender_of(run) == contender]
    fast_curve = curves(results).get("fast")
    if not theirs or not fast_curve:
        return None
    best = max(theirs, key=lambda result: result["knn"])
    minutes = minutes_to(best["knn"], fast_curve)
    return best["minutes"] / minutes if minutes else None


def curves(results: Results) -> dict[str, list[Point]]:
    """Joins the runs that differ only in `--epochs` into a curve, the shortest run first."""
    points: dict[str, list[Point]] = {}
    for run, result in sorted(results.items(), key=lambda item: item[1]["minutes"]):
        words = run.split()
        if "--epochs" in words:
            index = words.index("--epochs")
            del words[index : index + 2]
        points.setdefault(" ".join(words), []).append(Point(result["minutes"], result["knn"]))
    return points


def minutes_to(knn: float, curve: list[Point]) -> float | None:
    """Returns when the curve reaches this k-NN, between the two runs around it, or else None."""
    if curve[0].knn >= knn:
        return curve[0].minutes
    for before, after in pairwise(curve):
        if after.knn >= knn:
            share = (knn - before.knn) / (after.knn - before.knn)
            return before.minutes + share * (after.minutes - before.minutes)
    return None


def _plot(results: Results, file: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, points in curves(results).items():
        minutes, knn = zip(*points, strict=True)
        axes.plot(minutes, knn, marker="o", label=name)
    axes.set(xlabel="Minutes of the whole command", ylabel="k-NN top-1 (%)", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)


def print_table(report: dict[str, Any]) -> None:
    print(f"{'':40}{'Minutes':>8}{'k-NN':>7}{'Linear':>8}")
    for run, result in report["runs"].items():
        print(f"{run:40}{result['minutes']:8.1f}{result['knn']:7.1f}{result['linear']:8.1f}")
    if report["speedup"]:
        print(f"\nfast reaches lightly-train's best k-NN {report['speedup']:.1f} times as soon.")
    if report["time_ratio"]:
        print(f"\nfast reaches the release's k-NN in {report['time_ratio']:.2f} of its time.")
