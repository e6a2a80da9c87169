"""The two closed-form steps of continuing from trained weights."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.dist import all_reduce, broadcast
from mmpretrain.registry import HOOKS
from torch import Tensor

from cmtmae_mm.data.fits import CentreCrops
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
        images: How many each step uses.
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
        self.images, self.fit_head = images, fit_head
        self.centre, self.standardise = centre, standardise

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
                fit_visible_head(model, self._batches(runner.train_loop))

    def _batches(self, loop: PretrainLoop) -> Iterator[dict]:
        steps = -(-self.images // loop.sampler.step_size)
        with closing(loop.dataloader.stream(0, steps)) as stream:
            for batch in stream:
                yield from split(batch, loop.sampler.accumulation)

    def after_train_iter(self, runner: PretrainRunner, *args: Any, **kwargs: Any) -> None:
        files = runner.train_loop.dataloader.files
        if self.centre and files and runner.iter + 1 == runner.max_iters:
            model = runner.bare_model.eval()
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                features = pooled_features(model, CentreCrops(files), self.images).values
            if self.standardise and model.stage == 2 and len(features) >= FEWEST_IMAGES:
                scale, shift = equalising(features)
            else:
                scale, shift = torch.ones_like(features[0]), -features.mean(0)
            for values in (scale, shift):  # the ranks must stay bit-equal
                broadcast(values)
            transform_features(model.train(), scale, shift)


@torch.no_grad()
def fit_visible_head(model: CMTMAE, batches: Iterator[dict]) -> None:
    """Ridge regression from the student's visible tokens to the teacher's, over all ranks."""
    head = model.neck.head(VisibleTerm.name)
    width = head.in_features + 1
    sums = head.weight.new_zeros(width, width + head.out_features, dtype=torch.float64)
    for batch in batches:
        data = model.data_preprocessor(batch)
        stored = {key: data[key] for key in filter(is_stored_output, data)}
        masked = model.predict_masked(data["inputs"], **stored)
        images = resize(data["inputs"], model.backbone.img_size)
        tokens = F.pad(model.backbone.encode_visible(images, masked.mask.visible), (0, 1), value=1)
        rows = torch.cat([tokens, masked.targets[VisibleTerm.name]], dim=-1).double()
        rows[:, 0] *= model.masker.visible**0.5 / 2  # the loss favours the class token
        sums += rows.flatten(0, 1)[:, :width].T @ rows.flatten(0, 1)
    all_reduce(sums)
    gram, cross = sums.tensor_split([width], dim=1)
    ridge = RIDGE * gram.diag().mean() * torch.eye(len(gram), device=gram.device)
    solution = torch.linalg.solve(gram + ridge, cross)
    head.weight.copy_(solution[:-1].T)
    head.bias.copy_(solution[-1])


@torch.no_grad()
def transform_features(model: CMTMAE, scale: Tensor, shift: Tensor) -> None:
    """Scales and shifts every token that the encoder gives. The layers that read them undo it."""
    fold_into(model.backbone.ln1, scale, shift)
    heads = [model.neck.head(term.name) for term in model.terms if term.tokens == "visible"]
    for layer in (model.neck.decoder_embed, *heads):
        layer.weight /= scale
        layer.bias -= layer.weight @ shift
