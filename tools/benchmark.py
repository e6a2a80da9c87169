#!/usr/bin/env python
"""Times this package against plain and stock implementations. See docs/performance.md."""

import argparse
import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import cmtmae_mm  # noqa: F401  (makes mmpretrain importable)

# isort: split
import torch
from bench import embedding, loaders, products, quality, serving, steps, timing
from bench.setting import Setting, prepare

from cmtmae_mm.runtime.devices import cores, cpu_has_bf16, has_bf16

# Each group's contenders are alive together and take turns.
GROUPS: dict[str, dict[str, Any]] = {
    "stage2": {
        "plain": steps.plain,
        "paper": partial(steps.ours, "cmtmae_vit-b_stage2.py"),
        "fast": partial(steps.ours, "cmtmae_vit-b_fast_stage2.py"),
        "runner": steps.runner,
        "bf16": partial(steps.ours, "cmtmae_vit-b_stage2.py", precision="bf16"),
    },
    "mae": {"stock_mae": steps.stock_mae, "mae": partial(steps.ours, "mae_vit-b.py")},
    "stage1": {
        "stock_milan": steps.stock_milan,
        "stage1": partial(steps.ours, "cmtmae_vit-b_stage1.py"),
    },
    "loader": {"stock_loader": loaders.stock, "loader": loaders.ours},
    "large": {"stock_large_photos": loaders.stock_large, "large_photos": loaders.ours_large},
    "serving": {"network": serving.network, "load_model": serving.call},
    "embedding": {"timm_loop": embedding.plain, "embed": embedding.ours},
}
BASELINES = {
    "paper": "plain",
    "fast": "plain",
    "runner": "paper",
    "mae": "stock_mae",
    "stage1": "stock_milan",
    "loader": "stock_loader",
    "large_photos": "stock_large_photos",
    "bf16": "paper",
    "load_model": "network",
    "embed": "timm_loop",
}
LOADED = {
    "loader": loaders.BATCH_SIZE,
    "large": loaders.LARGE_PHOTOS,
    "serving": serving.CALLS,
    "embedding": embedding.IMAGES,
}  # images in one step


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, [name for group in GROUPS.values() for name in group]
    slow_bf16 = torch.cuda.is_available() or not cpu_has_bf16()  # a GPU's `paper` is bf16 already
    usual = [name for name in names if name != "bf16" or not slow_bf16]
    add("--only", nargs="+", choices=names, default=usual, metavar="NAME", help=", ".join(names))
    add("--images", type=Path, help="a folder for the loaders (default: made from sample photos)")
    add(
        "--batch-size",
        type=int,
        help="masked crops a step (default: 8, 128 on a GPU, 512 for --counts)",
    )
    add("--rounds", type=int, default=9)
    add("--compile", action=argparse.BooleanOptionalAction, help="our blocks (default: on a GPU)")
    add("--json", action="store_true", help="print one JSON object")
    add("--profile", type=Path, nargs="?", const=Path("work_dirs/traces"), metavar="DIR")
    add("--counts", action="store_true", help="count a step's FLOPs, bytes and kernels instead")
    add = parser.add_argument_group("time to quality, instead of the steps").add_argument
    add("--quality", type=Path, nargs=2, metavar=("TRAIN", "VAL"), help="class folders")
    add("--runs", nargs="+", default=quality.RUNS, metavar="RUN", help="such as 'fast --epochs 3'")
    add("--released", type=Path, metavar="CHECKOUT", help="of the release to compare with")
    add("--peer-python", default=sys.executable, metavar="PYTHON", help="one with lightly-train")
    add("--work-dir", type=Path, default=Path("work_dirs/benchmark"), metavar="D")
    arguments = parser.parse_args()
    if any(run.partition(" ")[0] not in quality.CONTENDERS for run in arguments.runs):
        parser.error(f"each of --runs begins with one of {', '.join(quality.CONTENDERS)}")
    if arguments.images and not arguments.images.is_dir():
        parser.error(f"there is no folder {arguments.images}")
    if arguments.rounds < 1 or (arguments.batch_size or 4) % 4:
        parser.error("--rounds must be 1 or more, and --batch-size a multiple of 4")
    return arguments


def gpu_name() -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, "CPU")


def measure(arguments: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    gpu = timing.in_child(gpu_name)
    setting = Setting(
        scratch,
        arguments.images or scratch / "photos",
        arguments.batch_size or (128 if gpu else 8),
        bool(gpu) if arguments.compile is None else arguments.compile,
    )
    timing.in_child(prepare, setting)
    if arguments.profile:
        arguments.profile.mkdir(parents=True, exist_ok=True)
    images: dict[str, int] = {}  # in a step of each contender
    yardsticks: dict[str, dict] = {}  # the libraries in its precision
    results: dict[str, timing.Result] = {}
    usual = "bf16" if timing.in_child(has_bf16) else "fp32"
    rates: dict[str, float] = {}  # of each library's matrix product, at its best
    for group, contenders in GROUPS.items():
        chosen: Any = {k: partial(v, setting) for k, v in contenders.items() if k in arguments.only}
        if not chosen:
            continue
        # On a GPU a round must outlast the loader's prefetched batches.
        count = 100 if gpu and group not in LOADED else 1
        libraries: dict[str, Any] = {}
        for name in chosen:
            images[name] = LOADED.get(group, setting.batch_size)
            yardsticks[name] = products.contenders(name if name == "bf16" else usual)
            libraries |= yardsticks[name]
        results |= timing.time_in_turns(
            chosen | libraries, arguments.rounds, count, arguments.profile
        )
        found = {library: products.FLOPS / results[library].median for library in libraries}
        rates |= {library: max(rate, rates.get(library, 0)) for library, rate in found.items()}
    rows = {
        name: describe(results[name], images[name], max(rates[library] for library in own))
        for name, own in yardsticks.items()
    }
    return {
        "device": gpu or f"{cpu_name()}, {cores()} cores",
        "torch": torch.__version__,
        "batch_size": setting.batch_size,
        "compiled": setting.compile_blocks,
        "matrix_gflops": max(rates[name] for name in rates if name.endswith(usual)) / 1e9,
        "library_gflops": {library: rate / 1e9 for library, rate in rates.items()},
        "contenders": rows,
        "speedup": {
            name: results[name].speedup_over(results[baseline])
            for name, baseline in BASELINES.items()
            if name in rows and baseline in rows
        },
    }


def describe(result: timing.Result, crops: int, matrix_rate: float) -> dict[str, Any]:
    return {
        "seconds": result.median,
        "fastest": min(result.seconds),
        "slowest": max(result.seconds),
        "images_per_second": crops / result.median,
        "gflop_per_image": result.flops / crops / 1e9,
        "matrix_share": result.flops / result.median / matrix_rate,
        "peak_gib": (result.peak_bytes or 0) / 2**30,
    }


def print_table(report: dict[str, Any]) -> None:
    print(
        "{device}, torch {torch}, {batch_size} masked crops a step, compiled: {compiled}".format(
            **report
        )
    )
    rates = (f"{library} {rate:,.0f}" for library, rate in report["library_gflops"].items())
    print(f"Matrix products in GFLOP/s: {', '.join(rates)}\n")
    print(
        f"{'':19}{'s/step (range)':>24}{'img/s':>9}{'GFLOP':>7}{'of rate':>9}{'GiB':>6}  speed-up"
    )
    for name, row in report["contenders"].items():
        seconds = "{seconds:.3f} ({fastest:.3f}-{slowest:.3f})".format(**row)
        figures = (
            "{images_per_second:>9.2f}{gflop_per_image:>7.1f}{matrix_share:>9.0%}{peak_gib:>6.1f}"
        )
        gain = report["speedup"].get(name)
        against = f"  {gain:.2f}x {BASELINES[name]}" if gain else ""
        print(f"{name:<19}{seconds:>24}{figures.format(**row)}{against}")


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.quality:
            report, show = quality.measure(arguments), quality.print_table
        elif arguments.counts:
            from bench import counts  # which needs a recent torch's inductor

            report, show = counts.measure(Path(scratch), arguments.batch_size), counts.print_table
        else:
            report, show = measure(arguments, Path(scratch)), print_table
    if arguments.json:
        print(json.dumps(report))
    else:
        show(report)


if __name__ == "__main__":
    main()
