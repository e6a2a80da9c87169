"""The FLOPs, bytes and kernels of a training step in bf16, counted without a GPU.

Nothing is computed: every operator gives empty tensors of the right shapes. A compiled region is
counted by the kernels that inductor's scheduler plans for Triton. Caches are ignored, so a kernel
moves each of its inputs and outputs once.
"""

import math
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor import compile_fx
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import ExternKernelSchedulerNode
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bench import training
from bench.flops import flops_of
from bench.setting import Setting, Work, write_teacher
from cmtmae_mm.runtime import compiling

aten = torch.ops.aten
PICKING = (aten.gather, aten.index_select, aten.index)  # these read no more than they write
OVERWRITING = (aten.copy_, aten.fill_, aten.zero_)  # these do not read what they write to
WITHOUT_KERNEL = (
    aten._local_scalar_dense,
    aten._unsafe_view,
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
)

BATCH_SIZE = 512
# What an H100 is assumed to sustain: about 55% of its peak in products and 75% in memory traffic.
FLOP_RATE = 550e12
BYTE_RATE = 2.5e12
LAUNCH_SECONDS = 5e-6


def measure(batch_size: int | None) -> dict[str, Any]:
    """Counts both stages of the paper's ViT-B, eager and compiled."""
    if torch.cuda.is_available():
        raise SystemExit("Error: --counts runs on the CPU. Set CUDA_VISIBLE_DEVICES=''.")
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        eager = Setting(scratch, scratch / "photos", batch_size or BATCH_SIZE, compile_blocks=False)
        settings = {"eager": eager, "compiled": eager._replace(compile_blocks=True)}
        write_teacher(eager.teacher_file)
        for stage in (1, 2):
            for mode, setting in settings.items():
                config_name = f"cmtmae_vit-b_stage{stage}.py"
                build = partial(training.ours, config_name, setting, precision="bf16")
                rows[f"stage {stage}, {mode}"] = count_step(build)
    graph_breaks = sum(torch._dynamo.utils.counters["graph_break"].values())
    return {"batch_size": eager.batch_size, "steps": rows, "graph_breaks": graph_breaks}


def print_table(report: dict[str, Any]) -> None:
    print(f"ViT-B, {report['batch_size']} images in bf16, {report['graph_breaks']} graph breaks\n")
    print(
        f"{'':18}{'TFLOP':>7}{'GB in products':>16}{'GB elsewhere':>14}{'Kernels':>9}{'H100 ms':>9}"
    )
    for name, row in report["steps"].items():
        print(
            f"{name:18}{row['flops'] / 1e12:7.1f}"
            f"{row['product_bytes'] / 1e9:16.0f}{row['other_bytes'] / 1e9:14.0f}"
            f"{row['kernels']:9,}{row['h100_nanoseconds'] / 1e6:9.0f}"
        )
    print("\nThe times are arithmetic from assumed rates, and not measurements.")


class _Counted(BaseException):
    """Ends a contender's work, past any handler that it has."""


def count_step(build: Callable[[], Work]) -> dict[str, int]:
    """Counts a contender's second step. The first compiles, and makes the optimiser's state."""
    dry_run = DryRun()
    counts_by_step = []

    def step_done() -> None:
        counts_by_step.append(dict(dry_run.counts))
        dry_run.counts.clear()
        if len(counts_by_step) == 2:
            raise _Counted

    with (
        # Regions that were compiled for an earlier contender would add to that one's counts.
        patch.object(compiling, "_compiled", cache(compiling._compiled.__wrapped__)),
        patch.object(torch, "compile", partial(torch.compile, backend=dry_run.compile)),
        patch.object(training, "keep_freed_memory", lambda: None),  # untouched pages cost nothing
        patch("cmtmae_mm.runtime.kernels.mkl_is_slow", lambda: False),
        torch._inductor.config.patch(cpu_backend="triton", force_disable_caches=True),
    ):
        work = build()
        with dry_run, suppress(_Counted):
            work(step_done)
    return counts_by_step[-1]


class DryRun(TorchDispatchMode):
    """Counts each operator in place of running it."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not _launches_kernel(operator):
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            return self._count_in_place(operator, args, kwargs)

        result = _empty_result(operator, args, kwargs)
        read = _bytes_in((args, kwargs))
        written = _bytes_in(result)
        if operator.overloadpacket in PICKING:
            read = min(read, written)
        flops = flops_of(operator.overloadpacket, args, kwargs, result)
        _add_kernel(self.counts, flops, moved=read + written)
        return result

    def _count_in_place(self, operator: Any, args: tuple, kwargs: dict) -> Any:
        moved = _bytes_in((args, kwargs))
        if operator.overloadpacket not in OVERWRITING:  # its targets are both read and written
            arguments = zip(operator._schema.arguments, args, strict=False)
            moved += _bytes_in([value for argument, value in arguments if argument.is_write])
        _add_kernel(self.counts, flops=0, moved=moved)
        return args[0] if operator._schema.returns else None

    def compile(self, graph: Any, inputs: list, **options: Any) -> Any:
        """Serves as a back end of `torch.compile`."""
        return compile_fx.compile_fx(graph, inputs, inner_compile=self._compile_graph)

    def _compile_graph(
        self, graph: Any, inputs: list, is_inference: bool = False, **options: Any
    ) -> Any:
        """Takes the place of inductor's code generation, for a forward or a backward graph."""
        planned = _count_planned_kernels(graph, inputs, is_inference)
        (outputs,) = graph.graph.output_node().args
        examples = tree_map_only(torch.fx.Node, _example_value, list(outputs))

        def run(arguments: list) -> list:
            self.counts.update(planned)
            arguments.clear()  # a boxed call takes them over
            return _empty_like(examples, "cpu")

        vars(run)["_boxed_call"] = True
        return run


def _launches_kernel(operator: Any) -> bool:
    if operator.namespace != "aten" or operator.overloadpacket in WITHOUT_KERNEL:
        return False
    return not operator.is_view and torch.Tag.inplace_view not in operator.tags


def _empty_result(operator: Any, args: tuple, kwargs: dict) -> Any:
    """Returns tensors with the shapes of the operator's result, which its meta kernel gives."""
    meta_args, meta_kwargs = _empty_like((args, kwargs), "meta")
    if "device" in meta_kwargs:
        meta_kwargs["device"] = "meta"
    return _empty_like(operator(*meta_args, **meta_kwargs), "cpu")


def _count_planned_kernels(graph: Any, inputs: list, is_inference: bool) -> Counter:
    counts: Counter = Counter()
    compile_fx.view_to_reshape(graph)
    with V.set_fake_mode(compile_fx.fake_tensor_prop(graph, inputs)):
        compile_fx._recursive_record_original_output_strides(graph)
        compile_fx._recursive_post_grad_passes(graph, is_inference)
        lowering = GraphLowering(graph, inputs, is_inference=is_inference)
        with V.set_graph_handler(lowering), V.set_debug_handler(DebugContext()):
            lowering.run(*inputs)
            lowering._update_scheduler()
            for kernel in lowering.scheduler.nodes:
                moved = kernel.get_read_write_buffers_sizes()
                if moved:
                    _add_kernel(counts, _planned_flops(kernel), moved)
    return counts


def _planned_flops(kernel: Any) -> int:
    """Returns the FLOPs of a call to a library. The kernels that inductor writes have none."""
    if not isinstance(kernel, ExternKernelSchedulerNode):
        return 0
    node = getattr(kernel.node, "fx_node", None)
    if not node or not hasattr(node.target, "overloadpacket"):
        return 0
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), _example_value)
    return flops_of(node.target.overloadpacket, args, kwargs, _example_value(node))


def _example_value(node: torch.fx.Node) -> Any:
    return node.meta["val"]


def _add_kernel(counts: Counter, flops: int, moved: int) -> None:
    """Counts a kernel. One with FLOPs is a product or attention; the others only move bytes."""
    counts["kernels"] += 1
    counts["flops"] += flops
    counts["product_bytes" if flops else "other_bytes"] += moved
    seconds = max(flops / FLOP_RATE, moved / BYTE_RATE, LAUNCH_SECONDS)
    counts["h100_nanoseconds"] += round(1e9 * seconds)


def _empty_like(values: Any, device: str) -> Any:
    """Replaces each tensor in a nest of values by an empty one of its layout on `device`."""

    def empty(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    return tree_map_only(Tensor, empty, values)


def _bytes_in(values: Any) -> int:
    """Returns the size of the tensors in a nest of values. An expanded dimension counts once."""
    total = 0
    for leaf in tree_leaves(values):
        if isinstance(leaf, Tensor):
            dimensions = zip(leaf.shape, leaf.stride(), strict=True)
            total += leaf.element_size() * math.prod(size for size, stride in dimensions if stride)
    return total
