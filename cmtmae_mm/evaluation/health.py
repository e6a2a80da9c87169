"""Signs that a model in training is learning or collapsing, and what drives its gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmtmae_mm.data.fits import CentreCrops
from cmtmae_mm.evaluation.features import Features, collect, features_of_batch
from cmtmae_mm.evaluation.probes import knn_accuracy, standardised, with_labels
from cmtmae_mm.labels.class_folders import class_of
from cmtmae_mm.models import CMTMAE

FEWEST_FOR_COLLAPSE = 10  # images; fewer have a low rank under any encoder
MIN_SPREAD = 0.01
MIN_RANK = 2.0
COLLAPSE_WARNING = (
    "The features have collapsed: different images get nearly the same ones. Lower the learning "
    "rate or alpha, or check that the images differ."
)
GRADIENT_SCALE = 1024  # keeps fp16's gradients from vanishing


# Measurements on images. Each takes at most `limit` of them.


def feature_health(model: CMTMAE, crops: CentreCrops, limit: int) -> dict[str, float]:
    """Returns the figures that show a collapse, and how well the attention follows a teacher's."""
    features = pooled_features(model, crops, limit).values
    values = {"feature_spread": spread(features), "effective_rank": effective_rank(features)}
    if model.masker.source in model.teachers:
        first_batch = crops.batches(crops.BATCH, model.input_size)[0]
        values["attention_agreement"] = _attention_agreement(model, first_batch.tiles)
    return values


def collapsed(values: dict[str, float]) -> bool:
    """Whether the figures of `feature_health` show a collapse."""
    return values["feature_spread"] < MIN_SPREAD or values["effective_rank"] < MIN_RANK


def spread(features: Tensor) -> float:
    """Returns the root mean square distance of unit features from their mean, from 0 to 1."""
    return float(F.normalize(features, dim=1).var(0, correction=0).sum().sqrt())


def effective_rank(features: Tensor) -> float:
    """Returns the exponential of the entropy of the centred features' singular values."""
    singular_values = torch.linalg.svdvals(features - features.mean(0))
    shares = singular_values / singular_values.sum().clamp_min(1e-12)
    return float(torch.special.entr(shares).sum().exp())


def _attention_agreement(model: CMTMAE, images: Tensor) -> float:
    """Returns the mean correlation of the guiding teacher's attention maps with the student's."""

    def centred_map(attention: Tensor) -> Tensor:
        attention_map = model.masker.to_map(attention)
        return attention_map - attention_map.mean(1, keepdim=True)

    crops = model.crops(_preprocessed(model, images))
    teacher = model.ask(model.masker.source, crops)
    student = model.backbone.forward_with_attention(crops.for_student)
    cosines = F.cosine_similarity(centred_map(teacher.attention), centred_map(student.attention))
    return float(cosines.mean())


def held_out_loss(model: CMTMAE, crops: CentreCrops, limit: int) -> float:
    """Returns the mean loss, under the same mask noise at every call."""
    total = 0.0
    images = 0
    with model.fixed_masks():
        for batch in crops.batches(limit, model.input_size):
            terms = model.loss(_preprocessed(model, batch.tiles))
            total += len(batch.tiles) * float(sum(terms.values()))
            images += len(batch.tiles)
    return total / images


def held_out_knn(model: CMTMAE, crops: CentreCrops, limit: int) -> dict[str, float]:
    """Classifies each held-out image by the others, since the training images have no labels."""
    features = pooled_features(model, crops, limit)
    classes = sorted({class_of(name) or "" for name in features.names})
    as_saved = with_labels(features, classes)
    (with_equal_channels,) = standardised(as_saved)
    return {
        "val_knn": knn_accuracy(as_saved),
        "val_knn_standardised": knn_accuracy(with_equal_channels),
    }


def pooled_features(model: CMTMAE, crops: CentreCrops, limit: int) -> Features:
    """Returns the student's feature of each whole crop."""

    def network(images: Tensor) -> Tensor:
        return model.pooled_features(_preprocessed(model, images))

    batches = crops.batches(limit, model.backbone.img_size)
    return collect(features_of_batch(network, batch) for batch in batches)


def _preprocessed(model: CMTMAE, images: Tensor) -> Tensor:
    return model.data_preprocessor({"inputs": images})["inputs"]


# The gradient.


def gradient_shares(model: CMTMAE, batch: dict[str, Any]) -> Tensor:
    """Returns each weighted term's gradient norm at the encoder's output, over their sum.

    They are in the order of `model.terms`. No weight, gradient, buffer or generator changes.
    """
    encoded: list[Tensor] = []

    def cut_off_encoder(decoder: nn.Module, arguments: tuple) -> tuple:
        tokens, *other_arguments = arguments
        tokens = tokens.detach().requires_grad_()
        encoded.append(tokens)
        return tokens, *other_arguments

    with (
        _in_eval_mode(model),
        model.neck.register_forward_pre_hook(cut_off_encoder),
        torch.compiler.set_stance("force_eager"),
        model.fixed_masks(),
    ):
        losses = model(**model.data_preprocessor(batch), mode="loss")
        term_losses = [losses[f"loss_{term.name}"] for term in model.terms]
        norms = torch.stack([_gradient_norm(loss, encoded) for loss in term_losses])
    return norms / norms.sum().clamp_min(torch.finfo(norms.dtype).tiny)


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Gives each module its own mode back afterwards, which `train()` would not."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def _gradient_norm(loss: Tensor, inputs: list[Tensor]) -> Tensor:
    gradients = torch.autograd.grad(
        GRADIENT_SCALE * loss, inputs, retain_graph=True, materialize_grads=True
    )
    return torch.cat([gradient.flatten() for gradient in gradients]).float().norm()
