"""The two closed-form steps of continuing from trained weights."""

import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.dist import all_reduce, broadcast
from mmpretrain.registry import HOOKS
from torch import Tensor

from cmtmae_mm.data.fits import CentreCrops
from cmtmae_mm.data.sources.files import ImageFiles
from cmtmae_mm.engine.batches import split
from cmtmae_mm.engine.loop import PretrainLoop
from cmtmae_mm.engine.pretrain_runner import PretrainHook, PretrainRunner
from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation.channels import FEWEST_IMAGES, equalising, fold_into
from cmtmae_mm.evaluation.health import pooled_features
from cmtmae_mm.models import CMTMAE, CMTMAEDecoder
from cmtmae_mm.models.loss import VisibleTerm
from cmtmae_mm.models.preprocessor import is_stored_output
from cmtmae_mm.models.tokens import resize

RIDGE = 1e-3  # of the mean square of the tokens


@HOOKS.register_module()
class AdaptHook(PretrainHook):
    """Fits the head on the visible tokens before stage 1, and centres the features after a stage.

    A random head's gradients would undo what the encoder knows. And one domain's images share a
    large common direction, which hides their differences from a cosine.

    Args:
        images: How many each of the two steps uses.
        standardise: After stage 2, also give the centred channels one deviation.
    """

    priority = "NORMAL"  # after the teacher's store, and before the monitor and the checkpoint

    def __init__(
        self,
        images: int = 256,
        fit_head: bool = True,
        centre: bool = True,
        standardise: bool = False,
    ) -> None:
        if standardise and not centre:
            raise UserError("AdaptHook's standardise centres too. Set standardise=False.")
        self.images = images
        self.fit_head = fit_head
        self.centre = centre
        self.standardise = standardise

    def before_train(self, runner: PretrainRunner) -> None:
        model = runner.bare_model
        if self.centre and runner.train_loop.dataloader.files is None:
            raise UserError("AdaptHook centres on image files, and this data set has none.")
        if self.centre and not isinstance(model.neck, CMTMAEDecoder):
            raise UserError("AdaptHook cannot centre the input of your decoder. Set centre=False.")
        if self.fit_head and VisibleTerm.name not in model.loss_weights:
            raise UserError("AdaptHook has no head to fit. Set model.head.visible_weight=1.")
        if self.fit_head and model.stage == 1 and not runner._has_loaded:
            with torch.compiler.set_stance("force_eager"), model.fixed_masks():
                fit_visible_head(model, self._first_batches(runner.train_loop))

    def after_train_iter(self, runner: PretrainRunner, *args: Any, **kwargs: Any) -> None:
        files = runner.train_loop.dataloader.files
        is_last_step = runner.iter + 1 == runner.max_iters
        if self.centre and files and is_last_step:
            self._centre_features(runner.bare_model, files)

    def _first_batches(self, loop: PretrainLoop) -> Iterator[dict]:
        steps = math.ceil(self.images / loop.sampler.step_size)
        with closing(loop.dataloader.stream(0, steps)) as stream:
            for batch in stream:
                yield from split(batch, loop.sampler.accumulation)

    def _centre_features(self, model: CMTMAE, files: ImageFiles) -> None:
        model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            features = pooled_features(model, CentreCrops(files), self.images).values
        model.train()
        if self.standardise and model.stage == 2 and len(features) >= FEWEST_IMAGES:
            scale, shift = equalising(features)
        else:
            scale = torch.ones_like(features[0])
            shift = -features.mean(0)
        broadcast(scale)  # the ranks must stay bit-equal
        broadcast(shift)
        transform_features(model, scale, shift)


@torch.no_grad()
def fit_visible_head(model: CMTMAE, batches: Iterator[dict]) -> None:
    """Fits the head by ridge regression from the student's visible tokens to the teacher's."""
    head = model.neck.head(VisibleTerm.name)
    width = head.in_features + 1  # with a constant for the bias
    # For inputs X and targets Y, this holds X^T X and X^T Y side by side.
    products = head.weight.new_zeros(width, width + head.out_features, dtype=torch.float64)
    for batch in batches:
        rows = _inputs_and_targets(model, batch)
        products += rows[:, :width].T @ rows
    all_reduce(products)
    gram, cross = products.tensor_split([width], dim=1)
    ridge = RIDGE * gram.diag().mean() * torch.eye(width, device=gram.device)
    solution = torch.linalg.solve(gram + ridge, cross)
    head.weight.copy_(solution[:-1].T)
    head.bias.copy_(solution[-1])


def _inputs_and_targets(model: CMTMAE, batch: dict) -> Tensor:
    """Returns a row for each visible token: the student's features, a one, and the target."""
    data = model.data_preprocessor(batch)
    stored = {key: value for key, value in data.items() if is_stored_output(key)}
    masked = model.predict_masked(data["inputs"], **stored)
    images = resize(data["inputs"], model.backbone.img_size)
    tokens = model.backbone.encode_visible(images, masked.mask.visible)
    inputs = F.pad(tokens, (0, 1), value=1)
    rows = torch.cat([inputs, masked.targets[VisibleTerm.name]], dim=-1).double()
    rows[:, 0] *= model.masker.visible_count**0.5 / 2  # the loss favours the class token
    return rows.flatten(0, 1)


@torch.no_grad()
def transform_features(model: CMTMAE, scale: Tensor, shift: Tensor) -> None:
    """Scales and shifts every token that the encoder gives. The layers that read them undo it."""
    fold_into(model.backbone.ln1, scale, shift)
    heads = [model.neck.head(term.name) for term in model.terms if term.tokens == "visible"]
    for layer in (model.neck.decoder_embed, *heads):
        layer.weight /= scale
        layer.bias -= layer.weight @ shift
