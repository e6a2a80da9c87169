"""The step benchmark: each contender's time, FLOPs and memory, and its speed-up over a baseline."""

import tempfile
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench import inference, loaders, products, training
from bench.setting import Setting, Work, write_photos, write_teacher
from bench.timing import Timing, in_child, time_in_turns
from cmtmae_mm.runtime.devices import cores, cpu_has_bf16, has_bf16

CPU_BATCH_SIZE = 8
GPU_BATCH_SIZE = 128
GPU_STEPS_A_ROUND = 100  # a round of training must outlast the loader's prefetched batches


class Group(NamedTuple):
    """Contenders that are alive together and take turns."""

    contenders: dict[str, Callable[[Setting], Work]]
    images_a_step: int | None = None  # None for training, which takes --batch-size

    @property
    def trains(self) -> bool:
        return self.images_a_step is None


def loader_group(batch_size: int) -> Group:
    stock = partial(loaders.stock, batch_size=batch_size)
    ours = partial(loaders.ours, batch_size=batch_size)
    return Group({"stock_loader": stock, "loader": ours}, images_a_step=batch_size)


GROUPS = (
    Group(
        {
            "plain": training.plain,
            "paper": partial(training.ours, "cmtmae_vit-b_stage2.py"),
            "fast": partial(training.ours, "cmtmae_vit-b_fast_stage2.py"),
            "runner": training.through_runner,
            "bf16": partial(training.ours, "cmtmae_vit-b_stage2.py", precision="bf16"),
        }
    ),
    Group({"stock_mae": training.stock_mae, "mae": partial(training.ours, "mae_vit-b.py")}),
    Group(
        {
            "stock_milan": training.stock_milan,
            "stage1": partial(training.ours, "cmtmae_vit-b_stage1.py"),
        }
    ),
    loader_group(batch_size=240),
    Group(
        {"stock_large_photos": loaders.stock_large, "large_photos": loaders.ours_large},
        loaders.LARGE_PHOTOS,
    ),
    Group({"network": inference.bare_network, "load_model": inference.model_call}, inference.CALLS),
    Group({"timm_loop": inference.timm_loop, "embed": inference.embed}, inference.EMBEDDED_IMAGES),
)
CONTENDERS = [name for group in GROUPS for name in group.contenders]
BASELINES = {
    "paper": "plain",
    "fast": "plain",
    "runner": "paper",
    "bf16": "paper",
    "mae": "stock_mae",
    "stage1": "stock_milan",
    "loader": "stock_loader",
    "large_photos": "stock_large_photos",
    "load_model": "network",
    "embed": "timm_loop",
}


def default_contenders() -> list[str]:
    """Leaves out `bf16` on a GPU, whose `paper` is bf16 already, and on a CPU that lacks it."""
    wants_bf16 = not torch.cuda.is_available() and cpu_has_bf16()
    return [name for name in CONTENDERS if name != "bf16" or wants_bf16]


def measure(arguments: Namespace) -> dict[str, Any]:
    gpu = in_child(_gpu_name)
    usual_precision = "bf16" if in_child(has_bf16) else "fp32"
    precisions = {name: "bf16" if name == "bf16" else usual_precision for name in arguments.only}
    groups = _groups_of(arguments.only)
    if arguments.profile:
        arguments.profile.mkdir(parents=True, exist_ok=True)

    timings: dict[str, Timing] = {}
    library_rates: dict[str, float] = {}  # FLOP/s of each library's matrix product, at its best
    with tempfile.TemporaryDirectory() as scratch:
        setting = _prepare_setting(Path(scratch), arguments, groups, has_gpu=gpu is not None)
        for group in groups:
            contenders = {name: partial(build, setting) for name, build in group.contenders.items()}
            libraries: dict[str, Any] = {}
            for name in contenders:
                libraries |= products.contenders(precisions[name])
            steps = GPU_STEPS_A_ROUND if gpu and group.trains else 1
            rounds = arguments.rounds
            timings |= time_in_turns(contenders | libraries, rounds, steps, arguments.profile)
            for library in libraries:
                rate = products.flops_a_step() / timings[library].median
                library_rates[library] = max(rate, library_rates.get(library, 0))

    def best_rate(precision: str) -> float:
        return max(library_rates[library] for library in products.contenders(precision))

    rows = {}
    for group in groups:
        images = group.images_a_step or setting.batch_size
        for name in group.contenders:
            rows[name] = _row(timings[name], images, best_rate(precisions[name]))
    main_precision = usual_precision if usual_precision in precisions.values() else "bf16"
    return {
        "device": gpu or f"{_cpu_name()}, {cores()} cores",
        "torch": torch.__version__,
        "batch_size": setting.batch_size,
        "compiled": setting.compile_blocks,
        "matrix_gflops": best_rate(main_precision) / 1e9,
        "library_gflops": {library: rate / 1e9 for library, rate in library_rates.items()},
        "contenders": rows,
        "speedup": {
            name: timings[name].speedup_over(timings[baseline])
            for name, baseline in BASELINES.items()
            if name in rows and baseline in rows
        },
    }


def _groups_of(names: list[str]) -> list[Group]:
    """Returns the groups that have any of these contenders, without their others."""
    groups = []
    for group in GROUPS:
        chosen = {name: build for name, build in group.contenders.items() if name in names}
        if chosen:
            groups.append(group._replace(contenders=chosen))
    return groups


def _prepare_setting(
    scratch: Path, arguments: Namespace, groups: list[Group], has_gpu: bool
) -> Setting:
    setting = Setting(
        scratch=scratch,
        images=arguments.images or scratch / "photos",
        batch_size=arguments.batch_size or (GPU_BATCH_SIZE if has_gpu else CPU_BATCH_SIZE),
        compile_blocks=has_gpu if arguments.compile is None else arguments.compile,
    )
    if not arguments.images:
        in_child(write_photos, setting.images)
    if any(group.trains for group in groups):
        in_child(write_teacher, setting.teacher_file)
    return setting


def _gpu_name() -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def _cpu_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return "CPU"


def _row(timing: Timing, images: int, matrix_rate: float) -> dict[str, float]:
    return {
        "seconds": timing.median,
        "fastest": min(timing.seconds),
        "slowest": max(timing.seconds),
        "images_per_second": images / timing.median,
        "gflop_per_image": timing.flops / images / 1e9,
        "matrix_share": timing.flops / timing.median / matrix_rate,
        "peak_gib": (timing.peak_bytes or 0) / 2**30,
    }


def print_table(report: dict[str, Any]) -> None:
    title = "{device}, torch {torch}, {batch_size} masked crops a step, compiled: {compiled}"
    print(title.format_map(report))
    rates = (f"{library} {rate:,.0f}" for library, rate in report["library_gflops"].items())
    print(f"Matrix products in GFLOP/s: {', '.join(rates)}\n")
    print(
        f"{'':19}{'s/step (range)':>24}{'img/s':>9}{'GFLOP':>7}{'of rate':>9}{'GiB':>6}  speed-up"
    )
    for name, row in report["contenders"].items():
        seconds = f"{row['seconds']:.3f} ({row['fastest']:.3f}-{row['slowest']:.3f})"
        line = (
            f"{name:<19}{seconds:>24}{row['images_per_second']:>9.2f}"
            f"{row['gflop_per_image']:>7.1f}{row['matrix_share']:>9.0%}{row['peak_gib']:>6.1f}"
        )
        if name in report["speedup"]:
            line += f"  {report['speedup'][name]:.2f}x {BASELINES[name]}"
        print(line)
