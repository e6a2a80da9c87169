"""The FLOPs, bytes and kernels of a training step in bf16, counted without a GPU.

Nothing is computed: every operator gives empty tensors of the right shapes. A compiled region is
counted by the kernels that inductor's scheduler plans for Triton. Caches are ignored, so a kernel
moves each of its inputs and outputs once.
"""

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

from bench import steps
from bench.flops import flops_of
from bench.setting import Setting, Work, prepare
from cmtmae_mm.runtime import compiling

aten = torch.ops.aten
PICKING = (aten.gather, aten.index_select, aten.index)  # these read no more than they write
OVERWRITING = (aten.copy_, aten.fill_, aten.zero_)
FREE = (aten._unsafe_view, aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
# What an H100 is assumed to sustain: about 55% of its peak in products and 75% in memory traffic.
FLOP_RATE, BYTE_RATE, LAUNCH_SECONDS = 550e12, 2.5e12, 5e-6


def add_kernel(counts: Counter, flops: int, moved: int) -> None:
    """A kernel with FLOPs is a matrix product or attention. The others only move memory."""
    counts["kernels"] += 1
    counts["flops"] += flops
    counts["product_bytes" if flops else "other_bytes"] += moved
    seconds = max(flops / FLOP_RATE, moved / BYTE_RATE, LAUNCH_SECONDS)
    counts["h100_nanoseconds"] += round(1e9 * seconds)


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
        kwargs, packet = kwargs or {}, operator.overloadpacket
        is_free = operator.is_view or packet in FREE or operator.namespace != "aten"
        if is_free or packet is aten._local_scalar_dense or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        read = _bytes((args, kwargs))
        if operator._schema.is_mutable:
            pairs = zip(operator._schema.arguments, args, strict=False)
            written = _bytes([value for argument, value in pairs if argument.is_write])
            add_kernel(self.counts, 0, read + (0 if packet in OVERWRITING else written))
            return args[0] if operator._schema.returns else None
        shapes, options = tree_map_only(Tensor, _empty_on("meta"), (args, kwargs))
        options |= {"device": "meta"} if "device" in options else {}
        result = tree_map_only(Tensor, _empty_on("cpu"), operator(*shapes, **options))
        read = min(read, _bytes(result)) if packet in PICKING else read
        add_kernel(self.counts, flops_of(packet, args, kwargs, result), read + _bytes(result))
        return result

    def compile(self, graph: Any, inputs: list, **options: Any) -> Any:
        """As a back end of `torch.compile`."""
        return compile_fx.compile_fx(graph, inputs, inner_compile=self._plan)

    def _plan(self, graph: Any, inputs: list, is_inference: bool = False, **options: Any) -> Any:
        """Takes the place of inductor's code generation, for a forward or a backward graph."""
        planned: Counter = Counter()
        compile_fx.view_to_reshape(graph)
        with V.set_fake_mode(compile_fx.fake_tensor_prop(graph, inputs)):
            compile_fx._recursive_record_original_output_strides(graph)
            compile_fx._recursive_post_grad_passes(graph, is_inference)
            lowering = GraphLowering(graph, inputs, is_inference=is_inference)
            with V.set_graph_handler(lowering), V.set_debug_handler(DebugContext()):
                lowering.run(*inputs)
                lowering._update_scheduler()
                for kernel in lowering.scheduler.nodes:
                    if moved := kernel.get_read_write_buffers_sizes():
                        add_kernel(planned, _planned_flops(kernel), moved)
        (outputs,) = graph.graph.output_node().args
        examples = tree_map_only(torch.fx.Node, lambda node: node.meta["val"], list(outputs))

        def run(arguments: list) -> list:
            self.counts.update(planned)
            arguments.clear()
            return tree_map_only(Tensor, _empty_on("cpu"), examples)

        vars(run)["_boxed_call"] = True
        return run


def _planned_flops(kernel: Any) -> int:
    node = isinstance(kernel, ExternKernelSchedulerNode) and getattr(kernel.node, "fx_node", None)
    if not node or not hasattr(node.target, "overloadpacket"):
        return 0
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    return flops_of(node.target.overloadpacket, args, kwargs, node.meta["val"])


def _empty_on(device: str) -> Callable[[Tensor], Tensor]:
    return lambda like: torch.empty_strided(
        like.shape, like.stride(), dtype=like.dtype, device=device
    )


def _bytes(values: Any) -> int:
    """An expanded dimension counts once."""
    total = 0
    for tensor in (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)):
        sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
        total += torch.Size(sizes).numel() * tensor.element_size()
    return total


class _Counted(BaseException):
    pass


def count_step(build: Callable[[], Work]) -> dict[str, int]:
    """Of a contender's second step, since the first compiles and makes the optimiser's state."""
    dry_run, found = DryRun(), []

    def step_done() -> None:
        found.append(dict(dry_run.counts))
        dry_run.counts.clear()
        if len(found) == 2:
            raise _Counted

    with (
        # Regions that were compiled for an earlier step would add to that step's counts.
        patch.object(compiling, "_compiled", cache(compiling._compiled.__wrapped__)),
        patch.object(torch, "compile", partial(torch.compile, backend=dry_run.compile)),
        patch.object(steps, "keep_freed_memory", lambda: None),  # untouched pages cost nothing
        patch("cmtmae_mm.runtime.kernels.mkl_is_slow", lambda: False),
        torch._inductor.config.patch(cpu_backend="triton", force_disable_caches=True),
    ):
        work = build()
        with dry_run, suppress(_Counted):
            work(step_done)
    return found[-1]


def measure(scratch: Path, batch_size: int | None) -> dict[str, Any]:
    """Both stages of the paper's ViT-B, eager and compiled."""
    if torch.cuda.is_available():
        raise SystemExit("Error: --counts runs on the CPU. Set CUDA_VISIBLE_DEVICES=''.")
    setting = Setting(scratch, scratch / "photos", batch_size or 512, compile_blocks=False)
    prepare(setting)
    rows = {}
    for stage in (1, 2):
        for mode in ("eager", "compiled"):
            chosen = setting._replace(compile_blocks=mode == "compiled")
            build = partial(steps.ours, f"cmtmae_vit-b_stage{stage}.py", chosen, precision="bf16")
            rows[f"stage {stage}, {mode}"] = count_step(build)
    breaks = sum(torch._dynamo.utils.counters["graph_break"].values())
    return {"batch_size": setting.batch_size, "steps": rows, "graph_breaks": breaks}


def print_table(report: dict[str, Any]) -> None:
    print("ViT-B, {batch_size} images in bf16, {graph_breaks} graph breaks\n".format(**report))
    print(
        f"{'':18}{'TFLOP':>7}{'GB in products':>16}{'GB elsewhere':>14}{'Kernels':>9}{'H100 ms':>9}"
    )
    for name, row in report["steps"].items():
        products, others = row["product_bytes"] / 1e9, row["other_bytes"] / 1e9
        work = f"{row['flops'] / 1e12:7.1f}{products:16.0f}{others:14.0f}{row['kernels']:9,}"
        print(f"{name:18}{work}{row['h100_nanoseconds'] / 1e6:9.0f}")
    print("\nThe times are arithmetic from assumed rates, and not measurements.")
