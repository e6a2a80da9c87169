"""Time to quality: whole commands, start-up and teacher included, as k-NN against minutes."""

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
from typing import Any

import torch
from matplotlib.figure import Figure

from cmtmae_mm import export, load_encoder
from cmtmae_mm.runtime.files import write_text

RUNS = (
    *(f"fast --epochs {epochs}" for epochs in (1, 2, 3)),
    "fast",
    "lightly --epochs 14",
)
CONTENDERS = ("fast", "paper", "released", "lightly")


def measure(arguments: Namespace) -> dict[str, Any]:
    """Finished runs are kept in the work folder. One that was cut short starts again."""
    folder, (train, val) = arguments.work_dir.resolve(), arguments.quality
    file, data = folder / "quality.json", [str(train.resolve()), str(val.resolve())]
    report: dict[str, Any] = {"data": data, "runs": {}}
    report |= json.loads(file.read_bytes()) if file.exists() else {}
    if report["data"] != data:
        sys.exit(f"Error: {file} is of other images. Choose another --work-dir.")
    for run in (run for run in arguments.runs if run not in report["runs"]):
        if reason := _missing(run.split()[0], arguments):
            print(f"Skipping {run!r}: {reason}.", file=sys.stderr)
            continue
        report["runs"][run] = _train_and_probe(run, data, folder / "quality-run", arguments)
        write_text(file, json.dumps(report, indent=1))
    plot(report["runs"], folder / "quality.png")
    over = {name: speedup_over(name, report["runs"]) for name in ("lightly", "released")}
    return report | {
        "speedup": over["lightly"],
        "time_ratio": over["released"] and 1 / over["released"],
    }


def speedup_over(name: str, runs: dict[str, dict]) -> float | None:
    """The minutes of that contender's best run, over those that `fast` needs for its k-NN."""
    theirs = [result for run, result in runs.items() if run.split()[0] == name]
    if not theirs or not (ours := curves(runs).get("fast")):
        return None
    best = max(theirs, key=lambda result: result["knn"])
    minutes = minutes_to(best["knn"], ours)
    return minutes and best["minutes"] / minutes


def _missing(name: str, arguments: Namespace) -> str | None:
    if name == "released" and not arguments.released:
        return "it needs --released CHECKOUT"
    finds = "import importlib.util as u, sys; sys.exit(not u.find_spec('lightly_train'))"
    if name == "lightly" and subprocess.call([arguments.peer_python, "-c", finds]):
        return "lightly-train is not installed; see --peer-python"
    return None


def _train_and_probe(run: str, data: list[str], folder: Path, arguments: Namespace) -> dict:
    (name, *options), ours = shlex.split(run), [sys.executable, "-m", "cmtmae_mm"]
    if not torch.cuda.is_available() and "--precision" not in options:
        options += ["--precision", "fp32"]  # the same for every contender
    command = [*ours, "pretrain", data[0], "--work-dir", str(folder), *options]
    environment = dict(os.environ)
    if name == "released":
        environment["PYTHONPATH"] = str(arguments.released.resolve())
    elif name == "lightly":
        peer = str(Path(__file__).with_name("peer.py"))
        if not (teacher := folder.with_name("peer-teacher")).exists():
            export(load_encoder("facebook/dinov2-small", 112), "timm", teacher)
        command = [arguments.peer_python, peer, data[0], str(teacher), str(folder), *options]
    else:
        command += ["--recipe", name]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=sys.stderr, env=environment, cwd=folder)
    minutes = (time.perf_counter() - started) / 60
    probe = [*ours, "probe", str(folder), "--train", data[0], "--val", data[1], "--json"]
    scores = json.loads(subprocess.check_output(probe))
    shutil.rmtree(folder)
    return {"minutes": minutes, "knn": scores["knn"], "linear": scores["linear"]}


def curves(runs: dict[str, dict]) -> dict[str, list[tuple[float, float]]]:
    """Minutes and k-NN. The runs of one curve differ only in `--epochs`."""
    found: dict[str, list[tuple[float, float]]] = {}
    for run, result in sorted(runs.items(), key=lambda item: item[1]["minutes"]):
        words = run.split()
        kept = (word for last, word in pairwise(["", *words]) if "--epochs" not in (last, word))
        found.setdefault(" ".join(kept), []).append((result["minutes"], result["knn"]))
    return found


def minutes_to(knn: float, curve: list[tuple[float, float]]) -> float | None:
    """Between the two runs around it, or the shortest run's if that reaches it already."""
    for (early, low), (late, high) in pairwise([curve[0], *curve]):
        if high >= knn:
            return late if low >= knn else early + (late - early) * (knn - low) / (high - low)
    return None


def plot(runs: dict[str, dict], file: Path) -> None:
    axes = (figure := Figure(figsize=(6, 3.6), layout="constrained")).subplots()
    for name, points in curves(runs).items():
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
    axes.set(xlabel="Minutes of the whole command", ylabel="k-NN top-1 (%)", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)


def print_table(report: dict[str, Any]) -> None:
    print(f"{'':40}{'Minutes':>8}{'k-NN':>7}{'Linear':>8}")
    for run, result in report["runs"].items():
        print(f"{run:40}" + "{minutes:8.1f}{knn:7.1f}{linear:8.1f}".format_map(result))
    if speedup := report["speedup"]:
        print(f"\nfast reaches lightly-train's best k-NN {speedup:.1f} times as soon.")
    if ratio := report["time_ratio"]:
        print(f"\nfast reaches the release's k-NN in {ratio:.2f} of its time.")
