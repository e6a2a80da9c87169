"""The self-supervisor for both stages, and for the MAE baseline."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmpretrain.models import BaseSelfSupervisor
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError, check_choice, check_share
from cmtmae_mm.models.decoder import HEAD_NAMES
from cmtmae_mm.models.masker import Mask
from cmtmae_mm.models.teacher_output import TeacherOutput, stored_output
from cmtmae_mm.models.tokens import patchify, resize, take, with_class_token
from cmtmae_mm.weights.encoder_file import EncoderWeights
from cmtmae_mm.weights.keys import State
from cmtmae_mm.weights.strict import load_strictly


class MaskedPrediction(NamedTuple):
    """One pass of the student at the hidden patches. Both dicts are keyed by loss term."""

    attention_map: Tensor | None
    mask: Mask
    predictions: dict[str, Tensor]
    targets: dict[str, Tensor]


def _build(config: dict | None, default_type: str, **supplied: Any) -> Any:
    """Builds in mmpretrain's scope, whatever the caller's is."""
    with MODELS.switch_scope_and_registry("mmpretrain") as registry:
        return registry.build({"type": default_type, **(config or {}), **supplied})


@MODELS.register_module()
class CMTMAE(BaseSelfSupervisor):
    """Masked feature prediction, guided by a frozen teacher and, in stage 2, a momentum encoder.

    A part that the settings give no weight is not built.

    Args:
        target_generator: The teacher.
        alpha: The momentum encoder's share of the mask and the loss in stage 2.
        mask_alpha, target_alpha: Override `alpha` for one of the two.
        compile_blocks: Apply `torch.compile` to each block. Parameter names stay the same.
    """

    def __init__(
        self,
        backbone: dict,
        neck: dict | None = None,
        head: dict | None = None,
        target_generator: dict | None = None,
        masker: dict | None = None,
        momentum_encoder: dict | None = None,
        stage: int = 1,
        alpha: float = 0.3,
        mask_alpha: float | None = None,
        target_alpha: float | None = None,
        compile_blocks: bool = False,
        data_preprocessor: dict | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        check_choice("model.stage", stage, (1, 2))
        super().__init__(
            backbone=_build(backbone, "CMTMAEViT"),
            head=_build(head, "CMTMAEHead"),
            data_preprocessor=_build(data_preprocessor, "BatchPreprocessor"),
            init_cfg=init_cfg,
        )
        alphas = [alpha if own is None else own for own in (mask_alpha, target_alpha)]
        for value in alphas:
            check_share("model.alpha", value)
        self.stage = stage
        self.mask_alpha, self.target_alpha = alphas if stage == 2 else (0.0, 0.0)
        self.loss_weights = self.head.weights(self.target_alpha)

        grid, width = self.backbone.grid, self.backbone.embed_dims
        self.masker = _build(masker, "CollaborativeMasker", grid=grid)
        widths = {"pixel": 3 * self.backbone.patch_size**2, "student": width}
        guided, terms = self.masker.is_guided, self.loss_weights.keys()
        if terms & {"teacher", "visible"} or (guided and self.mask_alpha < 1):
            if target_generator is None:
                raise UserError("These settings need a teacher: set model.target_generator.")
            with torch.random.fork_rng(devices=[]):  # one seed, one decoder, whatever the teacher
                self.target_generator = _build(target_generator, "CLIPTeacher", grid=grid)
            widths["teacher"] = widths["visible"] = self.target_generator.width
        self.momentum_encoder = None
        if "student" in terms or (guided and self.mask_alpha > 0):
            self.momentum_encoder = _build(
                momentum_encoder, "MomentumEncoder", student=self.backbone
            )
        targets = {name: widths[name] for name in terms}
        self.neck = _build(neck, "CMTMAEDecoder", grid=grid, embed_dim=width, targets=targets)
        if compile_blocks:
            for block in self._blocks():
                block.compile(dynamic=False)

    def loss(self, inputs: Tensor, data_samples: Sequence[Tensor] | None = None) -> dict:
        """The weighted terms, which mmengine sums. `data_samples` holds stored teacher outputs."""
        _, _, predictions, targets = self.predict_masked(inputs, data_samples)
        return {
            f"loss_{name}": weight * self.head.term(name, predictions[name], targets[name])
            for name, weight in self.loss_weights.items()
        }

    def predict_masked(
        self, inputs: Tensor, stored: Sequence[Tensor] | None = None
    ) -> MaskedPrediction:
        images = resize(inputs, self.backbone.img_size)
        with torch.no_grad():
            teacher = stored_output(*stored) if stored else self.ask_teacher(inputs)
            student = self.momentum_encoder(images) if self.momentum_encoder else None
            attention_map = self.masker.mix(
                teacher.attention if teacher else None,
                student.attention if student else None,
                self.mask_alpha,
            )
            mask = self.masker(images, attention_map)
            targets = self._targets(images, teacher, student, mask)
        del teacher, student  # frees their last blocks' activations
        predictions = self.neck(self.backbone.encode_visible(images, mask.visible), mask)
        return MaskedPrediction(attention_map, mask, predictions, targets)

    attempt = predict_masked  # its name in the first release

    def ask_teacher(self, inputs: Tensor) -> TeacherOutput | None:
        if self.target_generator is None:
            return None
        return self.target_generator(self.data_preprocessor.normalise.undo(inputs))

    def _targets(
        self,
        images: Tensor,
        teacher: TeacherOutput | None,
        student: TeacherOutput | None,
        mask: Mask,
    ) -> dict[str, Tensor]:
        terms, hidden, targets = self.loss_weights, mask.hidden + 1, {}
        if "pixel" in terms:
            targets["pixel"] = take(patchify(images, self.backbone.patch_size), mask.hidden)
        if student and "student" in terms:
            targets["student"] = student.features(hidden)
        if teacher and "visible" in terms:
            seen = with_class_token(mask.visible)
            both = teacher.features(torch.cat([seen, hidden], dim=1))
            targets["visible"], targets["teacher"] = both.tensor_split([seen.shape[1]], dim=1)
        elif teacher and "teacher" in terms:
            targets["teacher"] = teacher.features(hidden)
        return targets

    @contextmanager
    def fixed_masks(self) -> Iterator[None]:
        """The same mask noise at every entry. The random stream outside is left as it was."""
        device = self.backbone.pos_embed.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(0)
            yield

    @property
    def input_size(self) -> tuple[int, int]:
        """The size to crop at: the student's or the teacher's, whichever is larger."""
        teacher = self.target_generator
        return max(self.backbone.img_size, teacher.img_size if teacher else (0, 0))

    def set_teacher_precision(self, bf16: bool) -> None:
        """A frozen teacher needs no fp32 copy for autocast to convert at every step."""
        if bf16 and self.target_generator:
            self.target_generator.tower.bfloat16()

    def encoder_weights(self) -> EncoderWeights:
        spec = self.backbone.spec(*self.data_preprocessor.statistics)
        return EncoderWeights(spec, self.backbone.state_dict())

    def start_from_stage1(self, state: State, source: Path) -> str:
        """Takes stage 1's student and decoder, and makes the momentum copy."""
        heads = tuple(f"neck.{name}." for name in HEAD_NAMES.values())
        line = load_strictly(self, state, source, optional=("momentum_encoder.", *heads))
        if self.momentum_encoder:
            self.momentum_encoder.reset(self.backbone)
        return line

    def init_weights(self) -> None:
        if self.is_init:
            return
        super().init_weights()
        if self.momentum_encoder:
            self.momentum_encoder.reset(self.backbone)

    def _blocks(self) -> list[nn.Module]:
        blocks = [*self.backbone.layers, *self.neck.decoder_blocks]
        if self.momentum_encoder:
            blocks += self.momentum_encoder.encoder.layers
        if self.target_generator:
            blocks += self.target_generator.tower.blocks
        return blocks
