"""Times contenders in turns. Each has its own process, so each has its own peak memory."""

import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench.flops import flop_counter_mode
from bench.setting import Work

# Forking saves the imports, and is safe as the parent runs no torch operation. CUDA forbids it.
PROCESSES: Any = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
MAX_PROFILED_STEPS = 3


class Timing(NamedTuple):
    seconds: list[float]  # for one step, in each round
    flops: int
    peak_bytes: int | None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def speedup_over(self, other: "Timing") -> float:
        """Returns the median of the rounds' ratios, which a drift in speed leaves alone."""
        rounds = zip(self.seconds, other.seconds, strict=True)
        return statistics.median(theirs / ours for ours, theirs in rounds)


def in_child(function: Callable, *arguments: Any) -> Any:
    """Calls a function in a process of its own, so that this one stays safe to fork."""
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        return pool.submit(function, *arguments).result()


def time_in_turns(
    contenders: dict[str, Callable[[], Work]], rounds: int, steps: int, traces: Path | None
) -> dict[str, Timing]:
    """Gives each contender `steps` steps in every round. `traces` is a folder for profiles."""
    try:
        workers = [_Worker(name, build, steps) for name, build in contenders.items()]
        for turn in range(rounds):
            for worker in reversed(workers) if turn % 2 else workers:  # drift then hits all alike
                worker.time_round()
        timings = {worker.name: worker.timing() for worker in workers}
        for worker in workers:
            if traces:
                worker.write_profile(traces)
            worker.stop()
        return timings
    finally:
        for process in PROCESSES.active_children():
            process.kill()


class _Worker:
    """A contender's process, which is warmed up and then waits for requests."""

    def __init__(self, name: str, build: Callable[[], Work], steps: int) -> None:
        print(f"Warming up {name}", file=sys.stderr)
        self.name = name
        self._pipe, far_end = PROCESSES.Pipe()
        self._process = PROCESSES.Process(target=_serve, args=(build, far_end, steps))
        self._process.start()
        far_end.close()
        self._flops = self._pipe.recv()
        self._seconds: list[float] = []

    def time_round(self) -> None:
        self._seconds.append(self._ask("time"))

    def timing(self) -> Timing:
        return Timing(self._seconds, self._flops, peak_bytes=self._ask("peak"))

    def write_profile(self, folder: Path) -> None:
        self._ask(folder / self.name)

    def stop(self) -> None:
        self._pipe.send("stop")
        self._process.join()

    def _ask(self, request: str | Path) -> Any:
        self._pipe.send(request)
        return self._pipe.recv()


# In a contender's process. The contender owns the loop, so the timing is written as generators that
# run between its steps: each `yield` lets it take one.


class _Finished(BaseException):
    """Ends a contender's work, past any handler that it has."""


def _serve(build: Callable[[], Work], pipe: Connection, steps: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # standard output is the parent's
    work = build()
    between_steps = _answer_requests(pipe, steps)
    next(between_steps)
    with suppress(_Finished):
        work(lambda: next(between_steps))


def _answer_requests(pipe: Connection, steps: int) -> Iterator[None]:
    _reset_peak_memory()
    yield  # the runner's first step also measures gradients, which torch's counter cannot follow
    with torch.compiler.set_stance("force_eager"), flop_counter_mode() as counter:
        yield
    yield from _take_steps(steps - 2)  # a GPU needs these to compile and settle
    pipe.send(counter.get_total_flops())
    while True:
        match pipe.recv():
            case "time":
                seconds = yield from _take_steps(steps)
                pipe.send(seconds / steps)
            case "peak":
                pipe.send(_peak_memory())
            case Path() as stem:
                yield from _profile_steps(min(steps, MAX_PROFILED_STEPS), stem)
                pipe.send(None)
            case "stop":
                raise _Finished


def _take_steps(count: int) -> Generator[None, None, float]:
    """Lets the contender take these steps, and returns their seconds."""
    started = time.perf_counter()
    for _ in range(count):
        yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def _profile_steps(count: int, stem: Path) -> Iterator[None]:
    with torch.profiler.profile() as profile:
        yield from _take_steps(count)
    profile.export_chrome_trace(f"{stem}.json")
    sort_by = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
    Path(f"{stem}.txt").write_text(profile.key_averages().table(sort_by, row_limit=25))


def _reset_peak_memory() -> None:
    with suppress(OSError):  # Linux only
        Path("/proc/self/clear_refs").write_text("5")


def _peak_memory() -> int | None:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    with suppress(OSError):  # Linux only
        status = Path("/proc/self/status").read_text()
        kibibytes = int(status.split("VmHWM:")[1].split()[0])
        return 1024 * kibibytes
    return None
