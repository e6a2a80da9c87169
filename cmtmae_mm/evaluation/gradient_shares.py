"""How much of the encoder's gradient each term of the loss supplies."""

from typing import Any

import torch
from torch import Tensor, nn

from cmtmae_mm.models import CMTMAE

LOSS_SCALE = 1024  # keeps fp16's gradients from vanishing


def gradient_shares(model: CMTMAE, batch: dict[str, Any]) -> Tensor:
    """Each weighted term's gradient norm at the encoder's output, over the sum of those norms.

    They are in the order of `model.terms`. No weight, gradient, buffer or generator changes.
    """
    encoded: list[Tensor] = []

    def cut_off_encoder(decoder: nn.Module, arguments: tuple) -> tuple:
        encoded.append(arguments[0].detach().requires_grad_())
        return encoded[-1], *arguments[1:]

    modes = {module: module.training for module in model.modules()}
    try:
        with (
            model.neck.register_forward_pre_hook(cut_off_encoder),
            torch.compiler.set_stance("force_eager"),
            model.fixed_masks(),
        ):
            losses = model.eval()(**model.data_preprocessor(batch), mode="loss")
            norms = torch.stack([_norm(losses[f"loss_{t.name}"], encoded) for t in model.terms])
    finally:
        for module, was_training in modes.items():
            module.training = was_training
    return norms / norms.sum().clamp_min(torch.finfo(norms.dtype).tiny)


def _norm(loss: Tensor, encoded: list[Tensor]) -> Tensor:
    gradients = torch.autograd.grad(
        LOSS_SCALE * loss, encoded, retain_graph=True, materialize_grads=True
    )
    return torch.cat([gradient.flatten() for gradient in gradients]).float().norm()
