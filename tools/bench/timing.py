"""Times contenders in turns. Each has its own process, so each has its own peak memory."""

import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench.flops import flop_counter_mode
from bench.setting import Work

# Forking saves the imports, and is safe as the parent runs no torch operation. CUDA forbids it.
PROCESSES: Any = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")


class Result(NamedTuple):
    seconds: list[float]  # for one step, in each round
    flops: int
    peak_bytes: int | None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def speedup_over(self, other: "Result") -> float:
        """The median of the rounds' ratios, which drift in the machine's speed leaves alone."""
        return statistics.median(a / b for a, b in zip(other.seconds, self.seconds, strict=True))


class _Finished(BaseException):
    pass


def time_in_turns(
    contenders: dict[str, Callable[[], Work]], rounds: int, steps: int, traces: Path | None
) -> dict[str, Result]:
    pipes, flops = {}, {}
    try:
        for name, build in contenders.items():
            print(f"Warming up {name}", file=sys.stderr)
            pipes[name], far_end = PROCESSES.Pipe()
            PROCESSES.Process(target=_serve, args=(build, far_end, steps)).start()
            far_end.close()
            flops[name] = pipes[name].recv()

        def ask(name: str, message: Any) -> Any:
            pipes[name].send(message)
            return pipes[name].recv()

        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for turn in range(rounds):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:  # drift then hits all alike
                seconds[name].append(ask(name, "time"))
        results = {name: Result(seconds[name], flops[name], ask(name, "peak")) for name in pipes}
        for name in pipes:
            if traces:
                ask(name, traces / name)
            pipes[name].send("stop")
        for process in PROCESSES.active_children():
            process.join()
        return results
    finally:
        for process in PROCESSES.active_children():
            process.kill()


def _serve(build: Callable[[], Work], pipe: Connection, steps: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # standard output is the parent's
    work = build()
    script = _script(pipe, steps)
    next(script)
    with suppress(_Finished):
        work(lambda: next(script))


def _script(pipe: Connection, steps: int) -> Any:
    """Runs between the contender's steps; each `yield` lets it take one."""
    _reset_peak()
    with torch.compiler.set_stance("force_eager"), flop_counter_mode() as counter:
        yield
    for _ in range(steps - 1):  # a GPU needs these to compile and settle
        yield
    _wait()
    pipe.send(counter.get_total_flops())
    while (message := pipe.recv()) != "stop":
        if message == "peak":
            pipe.send(_peak())
            continue
        with ExitStack() as stack:
            profile = None if message == "time" else stack.enter_context(torch.profiler.profile())
            started = time.perf_counter()
            for _ in range(min(steps, 3) if profile else steps):
                yield
            _wait()
            seconds = (time.perf_counter() - started) / steps
        if profile:
            profile.export_chrome_trace(f"{message}.json")
            key = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
            Path(f"{message}.txt").write_text(profile.key_averages().table(key, row_limit=25))
        pipe.send(seconds)
    raise _Finished


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _reset_peak() -> None:
    with suppress(OSError):  # Linux only
        Path("/proc/self/clear_refs").write_text("5")


def _peak() -> int | None:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    with suppress(OSError):
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return None


def in_child(function: Callable, *arguments: Any) -> Any:
    with PROCESSES.Pool(1) as pool:
        return pool.apply(function, arguments)
