"""Muon (Jordan et al., 2024) for the blocks' matrices, and AdamW for all else."""

from collections import defaultdict
from typing import Any

import torch
from mmpretrain.registry import OPTIMIZERS
from torch import Tensor

from cmtmae_mm.errors import UserError, check_share
from cmtmae_mm.runtime.kernels import batched_product

QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan's coefficients for the Newton-Schulz iteration
STEPS_ON_GRAM = 3  # in fp32; more would let the Gram matrix's rounding errors grow
ADAMW_RMS = 0.2  # of a typical update, so that both share a learning rate (Liu et al., 2025)


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.AdamW):
    """Groups marked `muon`, as `LayerDecayConstructor` marks them, take orthogonalised steps.

    torch's Muon is a second optimiser, treats one matrix at a time and iterates in bf16, which
    is slow on most devices that lack it.

    Args:
        momentum: Muon's, with Nesterov's correction.
        ns_steps: Newton-Schulz iterations.
    """

    def __init__(
        self, params: Any, momentum: float = 0.95, ns_steps: int = 5, **adamw: Any
    ) -> None:
        check_share("optimizer.momentum", momentum)
        super().__init__(params, **adamw)
        self.momentum = momentum
        self.ns_steps = ns_steps
        self.dtype = torch.float32  # of the iteration; the wrapper lowers it
        if not any(group.get("muon") for group in self.param_groups):
            raise UserError("MuonAdamW needs optim_wrapper.constructor='LayerDecayConstructor'.")

    def __setstate__(self, state: dict) -> None:
        """Skips AdamW's own, which expects a step count with every parameter."""
        torch.optim.Optimizer.__setstate__(self, state)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        all_groups = self.param_groups
        self.param_groups = [group for group in all_groups if not group.get("muon")]
        try:
            loss = super().step(closure)
        finally:
            self.param_groups = all_groups
        for group in all_groups:
            if group.get("muon"):
                self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for matrix in group["params"]:
            if matrix.grad is not None:
                by_shape[matrix.shape].append(matrix)
        for matrices in by_shape.values():
            self._step_together(matrices, group["lr"], group["weight_decay"])

    def _step_together(self, matrices: list[Any], lr: float, weight_decay: float) -> None:
        """Updates matrices of one shape as a batch."""
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        buffers = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
        gradients = torch.stack([matrix.grad for matrix in matrices])
        old_average = torch.stack(buffers)
        average = old_average.lerp(gradients, 1 - self.momentum)
        nesterov = gradients.lerp_(average, self.momentum)
        direction = orthogonalise(nesterov.flatten(2), self.ns_steps, self.dtype)

        change = torch.stack(matrices).mul_(-lr * weight_decay)
        scale = lr * ADAMW_RMS * max(direction.shape[1:]) ** 0.5
        change.sub_(direction.reshape_as(change), alpha=scale)

        found_inf = getattr(self, "found_inf", None)
        if found_inf is not None:  # skip the step on the device, as the fused AdamW does
            average = torch.where(found_inf > 0, old_average, average)
            change = change.where(found_inf == 0, 0)
        torch._foreach_copy_(buffers, average.unbind())
        torch._foreach_add_(matrices, change.unbind())


def orthogonalise(matrices: Tensor, steps: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Brings the singular values of each of (B, rows, columns) near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)).to(dtype)
    is_wide = x.shape[2] >= 2 * x.shape[1]
    at_once = STEPS_ON_GRAM if is_wide and dtype == torch.float32 else 1
    for done in range(0, steps, at_once):
        gram = batched_product(x, x.mT)
        x = batched_product(_newton_schulz(gram, min(at_once, steps - done)), x)
    return x.mT if is_tall else x


def _newton_schulz(gram: Tensor, steps: int) -> Tensor:
    """Returns the matrix that applies these iterations to X, from the smaller G = X X^T alone.

    One iteration is X <- P X with P = a + b G + c G^2, which makes G <- P G P.
    """
    a, b, c = QUINTIC
    polynomial = batched_product(gram, gram).mul_(c).add_(gram, alpha=b)
    polynomial.diagonal(dim1=1, dim2=2).add_(a)
    if steps == 1:
        return polynomial
    next_gram = batched_product(batched_product(polynomial, gram), polynomial)
    return batched_product(_newton_schulz(next_gram, steps - 1), polynomial)
