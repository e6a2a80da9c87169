"""A better start for a student with random weights."""

import torch
import torch.nn.functional as F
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
    """Makes a random patch embedding whiten the patches. Loaded weights are left alone.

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
        student = model.backbone
        if not isinstance(student, CMTMAEViT):
            raise UserError("WhitenHook needs a CMTMAEViT. Set default_hooks.whiten=None.")
        if model.stage == 2 or runner._has_loaded or student.loaded_spec:
            return
        images = resize(sample_inputs(model, runner.train_dataloader), student.img_size)
        _whiten_patch_embedding(student, images)
        decoder_blocks = getattr(model.neck, "decoder_blocks", ())  # a user's decoder may have none
        for block in (*student.layers, *decoder_blocks):
            if isinstance(block, Block):
                block.attn.proj.weight.mul_(self.residual_scale)
                block.ffn.layers[1].weight.mul_(self.residual_scale)


def _whiten_patch_embedding(student: CMTMAEViT, images: Tensor) -> None:
    columns = F.unfold(images, student.patch_size, stride=student.patch_size)
    patches = columns.mT.flatten(0, 1).double()  # one in each row
    moments = patches.T @ patches / len(patches)
    weight = student.patch_embed.projection.weight
    whitened = weight.flatten(1).double() @ whitening(moments)
    weight.copy_(whitened.view_as(weight))
    broadcast(weight.data)  # the ranks must stay bit-equal


def whitening(moments: Tensor) -> Tensor:
    """Returns the symmetric matrix that evens out these second moments, to a mean square of 1."""
    variances, directions = torch.linalg.eigh(moments)
    gains = (variances + NOISE * variances.mean()).rsqrt()
    mean_square = (variances * gains**2).mean()
    return (directions * (gains / mean_square.sqrt())) @ directions.T
