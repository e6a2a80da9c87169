"""Stage 2 as one would write it from stock mmpretrain modules and open_clip: the yardstick.

It has fused attention, fused AdamW and a foreach EMA, and computes only the class token's
attention row. tests/tools/test_benchmark.py shows that it gives this package's loss.
"""

import copy
from collections.abc import Sequence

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
        self.target_widths = [self.teacher.output_dim, self.student.embed_dims]
        self.decoder = MAEPretrainDecoder(
            num_patches=self.student.num_patches,
            embed_dim=self.student.embed_dims,
            predict_feature_dim=sum(self.target_widths),
            **decoder,
        )
        self.student.init_weights()
        self.decoder.init_weights()
        self.momentum_encoder = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Returns the loss of a uint8 batch."""
        images = normalise(pixels, IMAGENET_MEAN, IMAGENET_STD)
        teacher_target, teacher_attention = self._ask_teacher(pixels)
        student_target, student_attention = self._ask_momentum_encoder(images)
        attention = self.alpha * student_attention + (1 - self.alpha) * teacher_attention

        latent, restore_order, _, hidden = self.student(images, attention)
        predictions = self.decoder(latent, restore_order).float()
        teacher_prediction, student_prediction = predictions.split(self.target_widths, dim=-1)
        student_errors = _distance(student_prediction, student_target)
        teacher_errors = _distance(teacher_prediction, teacher_target)
        errors = self.alpha * student_errors + (1 - self.alpha) * teacher_errors
        return errors.gather(1, hidden).mean()

    @torch.no_grad()
    def update_momentum_encoder(self, momentum: float = 0.999) -> None:
        averages = list(self.momentum_encoder.parameters())
        torch._foreach_lerp_(averages, list(self.student.parameters()), 1 - momentum)

    @torch.no_grad()
    def _ask_teacher(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns CLIP's projected patch features, and its attention map."""
        clip = self.teacher
        images = normalise(pixels, clip.preprocess_cfg["mean"], clip.preprocess_cfg["std"])
        tokens = clip._embeds(images)
        *blocks, last = clip.transformer.resblocks
        for block in blocks:
            tokens = block(tokens)
        attn = last.attn
        attention = _class_attention(
            last.ln_1(tokens), attn.in_proj_weight, attn.in_proj_bias, attn.num_heads
        )
        return clip.ln_post(last(tokens))[:, 1:] @ clip.proj, attention

    @torch.no_grad()
    def _ask_momentum_encoder(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Returns its normed patch features, and its attention map."""
        vit = self.momentum_encoder
        patches, _ = vit.patch_embed(images)
        tokens = torch.cat([vit.cls_token.expand(len(images), -1, -1), patches], dim=1)
        tokens = tokens + vit.pos_embed
        *blocks, last = vit.layers
        for block in blocks:
            tokens = block(tokens)
        qkv = last.attn.qkv
        attention = _class_attention(last.ln1(tokens), qkv.weight, qkv.bias, last.attn.num_heads)
        return F.layer_norm(last(tokens)[:, 1:], tokens.shape[-1:], eps=1e-6), attention


def normalise(pixels: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    def in_levels(shares: Sequence[float]) -> Tensor:
        return (255 * torch.tensor(shares).view(3, 1, 1)).to(pixels.device, non_blocking=True)

    return (pixels - in_levels(mean)) / in_levels(std)


def _class_attention(tokens: Tensor, qkv_weight: Tensor, qkv_bias: Tensor, heads: int) -> Tensor:
    """Returns the class token's attention to the patches, averaged over heads. It sums to 1."""
    query_weight, key_weight, _ = qkv_weight.chunk(3)
    query_bias, key_bias, _ = qkv_bias.chunk(3)
    query = F.linear(tokens[:, :1], query_weight, query_bias).float().unflatten(-1, (heads, -1))
    keys = F.linear(tokens, key_weight, key_bias).float().unflatten(-1, (heads, -1))
    logits = (query * keys).sum(-1) * query.shape[-1] ** -0.5
    attention = logits.softmax(1).mean(-1)[:, 1:]
    return attention / attention.sum(1, keepdim=True)


def _distance(prediction: Tensor, target: Tensor) -> Tensor:
    return (F.normalize(prediction, dim=-1) - F.normalize(target.float(), dim=-1)).square().sum(-1)
