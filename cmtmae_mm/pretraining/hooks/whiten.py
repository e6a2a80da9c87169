"""A better start for a student with random weights."""

import torch
from mmengine.dist import broadcast
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS
from torch import Tensor

from cmtmae_mm.engine.sample_crops import sample_inputs
from cmtmae_mm.errors import UserError, check_share
from cmtmae_mm.models import CMTMAEViT
from cmtmae_mm.models.blocks import Block
from cmtmae_mm.models.tokens import resize
from cmtmae_mm.runtime.devices import unwrapped

NOISE = 0.01  # of the pixels' mean square; weaker directions are not raised further


@HOOKS.register_module()
class WhitenHook(Hook):
    """Has a random patch embedding whiten some crops' patches. Loaded weights are left alone.

    A few directions, such as the mean colour, hold most of a patch's variance and hide its texture.

    Args:
        residual_scale: Multiplies the random weights with which each block of the student and the
            decoder writes to its tokens. A small one lets the patches pass at first.
    """

    priority = "NORMAL"  # before the monitor

    def __init__(self, residual_scale: float = 1.0) -> None:
        check_share("WhitenHook's residual_scale", residual_scale)
        self.residual_scale = residual_scale

    @torch.no_grad()
    def before_train(self, runner: Runner) -> None:
        model = unwrapped(runner.model)
        if not isinstance(student := model.backbone, CMTMAEViT):
            raise UserError("WhitenHook needs a CMTMAEViT. Set default_hooks.whiten=None.")
        if model.stage == 2 or runner._has_loaded or student.loaded_spec:
            return
        images = resize(sample_inputs(model, runner.train_dataloader), student.img_size)
        patches = torch.nn.functional.unfold(images, student.patch_size, stride=student.patch_size)
        rows = patches.mT.flatten(0, 1).double()
        moments = rows.T @ rows / len(rows)
        weight = student.patch_embed.projection.weight
        weight.copy_((weight.flatten(1).double() @ whitening(moments)).view_as(weight))
        broadcast(weight.data)  # the ranks must stay bit-equal
        for block in (*student.layers, *getattr(model.neck, "decoder_blocks", ())):
            if isinstance(block, Block):
                block.attn.proj.weight.mul_(self.residual_scale)
                block.ffn.layers[1].weight.mul_(self.residual_scale)


def whitening(moments: Tensor) -> Tensor:
    """The symmetric matrix that evens out these second moments, to a mean square of 1."""
    values, vectors = torch.linalg.eigh(moments)
    gains = (values + NOISE * values.mean()).rsqrt()
    return vectors * (gains / (values * gains**2).mean().sqrt()) @ vectors.T
