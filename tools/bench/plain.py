"""Stage 2 as one would write it from stock mmpretrain modules and open_clip: the yardstick.

It has fused attention, fused AdamW and a foreach EMA, and computes only the class token's
attention row. tests/tools shows that it gives this package's loss.
"""

import copy
from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from mmpretrain.models import MAEPretrainDecoder, MILANViT
from torch import Tensor, nn

from cmtmae_mm.weights.spec import IMAGENET_MEAN, IMAGENET_STD


class PlainStage2(nn.Module):
    def __init__(self, teacher: str, backbone: dict, decoder: dict, alpha: float = 0.3) -> None:
        super().__init__()
        self.alpha = alpha
        self.teacher = open_clip.create_model(teacher).visual.requires_grad_(False).eval()
        self.student = MILANViT(**backbone)  # MAEViT, with visible patches drawn from a map
        self.widths = [self.teacher.output_dim, self.student.embed_dims]
        self.decoder = MAEPretrainDecoder(
            num_patches=self.student.num_patches,
            embed_dim=self.student.embed_dims,
            predict_feature_dim=sum(self.widths),
            **decoder,
        )
        self.student.init_weights()
        self.decoder.init_weights()
        self.average = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        clip = self.teacher.preprocess_cfg
        images = normalise(pixels, IMAGENET_MEAN, IMAGENET_STD)
        with torch.no_grad():
            f_t, a_t = self._teacher(normalise(pixels, clip["mean"], clip["std"]))
            f_s, a_s = self._average(images)
        latent, restore, _, hidden = self.student(images, self.alpha * a_s + (1 - self.alpha) * a_t)
        pred_t, pred_s = self.decoder(latent, restore).float().split(self.widths, dim=-1)
        errors = self.alpha * _distance(pred_s, f_s) + (1 - self.alpha) * _distance(pred_t, f_t)
        return errors.gather(1, hidden).mean()

    @torch.no_grad()
    def update_average(self, momentum: float = 0.999) -> None:
        pairs = list(self.average.parameters()), list(self.student.parameters())
        torch._foreach_lerp_(*pairs, 1 - momentum)

    def _teacher(self, images: Tensor) -> tuple[Tensor, Tensor]:
        x = self.teacher._embeds(images)
        *blocks, last = self.teacher.transformer.resblocks
        for block in blocks:
            x = block(x)
        attn = last.attn
        row = _class_row(last.ln_1(x), attn.in_proj_weight, attn.in_proj_bias, attn.num_heads)
        return self.teacher.ln_post(last(x))[:, 1:] @ self.teacher.proj, row

    def _average(self, images: Tensor) -> tuple[Tensor, Tensor]:
        vit = self.average
        x = torch.cat([vit.cls_token.expand(len(images), -1, -1), vit.patch_embed(images)[0]], 1)
        x = x + vit.pos_embed
        *blocks, last = vit.layers
        for block in blocks:
            x = block(x)
        row = _class_row(last.ln1(x), last.attn.qkv.weight, last.attn.qkv.bias, last.attn.num_heads)
        return F.layer_norm(last(x)[:, 1:], x.shape[-1:], eps=1e-6), row


def normalise(pixels: Tensor, mean: Any, std: Any) -> Tensor:
    mean, std = (255 * torch.tensor(each).view(3, 1, 1) for each in (mean, std))
    return (pixels - mean.to(pixels.device, non_blocking=True)) / std.to(
        pixels.device, non_blocking=True
    )


def _class_row(x: Tensor, weight: Tensor, bias: Tensor, heads: int) -> Tensor:
    (w_q, w_k, _), (b_q, b_k, _) = weight.chunk(3), bias.chunk(3)
    q = F.linear(x[:, :1], w_q, b_q).float().unflatten(-1, (heads, -1))
    k = F.linear(x, w_k, b_k).float().unflatten(-1, (heads, -1))
    row = ((q * k).sum(-1) * q.shape[-1] ** -0.5).softmax(1).mean(-1)[:, 1:]
    return row / row.sum(1, keepdim=True)


def _distance(prediction: Tensor, target: Tensor) -> Tensor:
    return (F.normalize(prediction, dim=-1) - F.normalize(target.float(), dim=-1)).square().sum(-1)
