"""Signs that a model in training is learning or collapsing, and what drives its gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmtmae_mm.data.fits import CentreCrops
from cmtmae_mm.evaluation.features import Features, collect, features_by
from cmtmae_mm.evaluation.probes import knn_accuracy, standardised, with_labels
from cmtmae_mm.labels.class_folders import class_of
from cmtmae_mm.models import CMTMAE

FEWEST_FOR_COLLAPSE = 10
MIN_SPREAD, MIN_RANK = 0.01, 2.0
COLLAPSE_WARNING = (
    "The features have collapsed: different images get nearly the same ones. Lower the learning "
    "rate or alpha, or check that the images differ."
)


def spread(features: Tensor) -> float:
    """The root mean square distance of unit features from their mean: 0 if all agree, 1 at most."""
    return float(F.normalize(features, dim=1).var(0, correction=0).sum().sqrt())


def effective_rank(features: Tensor) -> float:
    """The exponential of the entropy of the centred features' singular values."""
    values = torch.linalg.svdvals(features - features.mean(0))
    return float(torch.special.entr(values / values.sum().clamp_min(1e-12)).sum().exp())


def collapsed(values: dict[str, float]) -> bool:
    return values["feature_spread"] < MIN_SPREAD or values["effective_rank"] < MIN_RANK


def feature_health(model: CMTMAE, crops: CentreCrops, limit: int) -> dict[str, float]:
    features = pooled_features(model, crops, limit).values
    values = {"feature_spread": spread(features), "effective_rank": effective_rank(features)}
    inputs = _inputs(model, crops.batches(crops.BATCH, model.input_size)[0].tiles)
    if model.masker.source in model.teachers:
        batch = model.crops(inputs)
        teacher = model.ask(model.masker.source, batch)
        student = model.backbone.forward_with_attention(batch.for_student)
        maps = [model.masker.to_map(output.attention) for output in (teacher, student)]
        first, second = [each - each.mean(1, keepdim=True) for each in maps]
        values["attention_agreement"] = float(F.cosine_similarity(first, second).mean())
    return values


def held_out_loss(model: CMTMAE, crops: CentreCrops, limit: int) -> float:
    """Under the same mask noise at every call."""
    total, count = 0.0, 0
    with model.fixed_masks():
        for names, images, *_ in crops.batches(limit, model.input_size):
            total += len(names) * float(sum(model.loss(_inputs(model, images)).values()))
            count += len(names)
    return total / count


def held_out_knn(model: CMTMAE, crops: CentreCrops, limit: int) -> dict[str, float]:
    """Leave-one-out, since the training images have no labels."""
    features = pooled_features(model, crops, limit)
    plain = with_labels(features, sorted({class_of(name) or "" for name in features.names}))
    return {
        "val_knn": knn_accuracy(plain),
        "val_knn_standardised": knn_accuracy(*standardised(plain)),
    }


def _inputs(model: CMTMAE, images: Tensor) -> Tensor:
    return model.data_preprocessor({"inputs": images})["inputs"]


def pooled_features(model: CMTMAE, crops: CentreCrops, limit: int) -> Features:
    batches = crops.batches(limit, model.backbone.img_size)
    return collect(features_by(lambda tiles: model.pooled_features(_inputs(model, tiles)), batches))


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
