"""The self-supervisor for both stages, and for the MAE baseline."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.structures import BaseDataElement
from mmpretrain.models import BaseSelfSupervisor
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor, nn

from cmtmae_mm.compat.calling_runner import calling_runner, under_flexible_runner
from cmtmae_mm.errors import UserError, check_choice, check_share
from cmtmae_mm.models.decoder import HEAD_NAMES
from cmtmae_mm.models.encoder import load_encoder_into
from cmtmae_mm.models.masker import Mask
from cmtmae_mm.models.parts import build_part, build_preprocessor, plain
from cmtmae_mm.models.stage1 import load_stage1
from cmtmae_mm.models.teacher_output import TeacherOutput, stored_output
from cmtmae_mm.models.tokens import patchify, resize, take, with_class_token
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.checkpoints import FORMAT_VERSION
from cmtmae_mm.weights.spec import EncoderWeights
from cmtmae_mm.weights.strict import load_strictly


class MaskedPrediction(NamedTuple):
    """One pass of the student at the hidden patches. Both dicts are keyed by loss term."""

    attention_map: Tensor | None
    mask: Mask
    predictions: dict[str, Tensor]
    targets: dict[str, Tensor]


@MODELS.register_module()
class CMTMAE(BaseSelfSupervisor):
    """Masked feature prediction, guided by a frozen teacher and, in stage 2, a momentum encoder.

    A part that the settings give no weight is not built.

    Args:
        target_generator: The teacher.
        alpha: The momentum encoder's share of the mask and the loss in stage 2.
        mask_alpha, target_alpha: Override `alpha` for one of the two.
        stage1_from: Stage 1's checkpoint or work folder, from which stage 2 starts.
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
        stage1_from: str | None = None,
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        check_choice("model.stage", stage, (1, 2))
        super().__init__(
            backbone=build_part("backbone", backbone),
            head=build_part("head", head),
            data_preprocessor=build_preprocessor(data_preprocessor),
            init_cfg=init_cfg,
        )
        alphas = [alpha if own is None else own for own in (mask_alpha, target_alpha)]
        for value in alphas:
            check_share("model.alpha", value)
        self.stage, self.stage1_from = stage, stage1_from
        self.config = plain({"type": "CMTMAE", **arguments})
        self.mask_alpha, self.target_alpha = alphas if stage == 2 else (0.0, 0.0)
        self.loss_weights = self.head.weights(self.target_alpha)

        grid, width = self.backbone.grid, self.backbone.embed_dims
        self.masker = build_part("masker", masker, grid=grid)
        widths = {"pixel": 3 * self.backbone.patch_size**2, "student": width}
        guided, terms = self.masker.is_guided, self.loss_weights.keys()
        if terms & {"teacher", "visible"} or (guided and self.mask_alpha < 1):
            if target_generator is None:
                raise UserError("These settings need a teacher: set model.target_generator.")
            with torch.random.fork_rng(devices=[]):  # one seed, one decoder, whatever the teacher
                self.target_generator = build_part("target_generator", target_generator, grid=grid)
            widths["teacher"] = widths["visible"] = self.target_generator.width
        self.momentum_encoder = None
        if "student" in terms or (guided and self.mask_alpha > 0):
            self.momentum_encoder = build_part(
                "momentum_encoder", momentum_encoder, student=self.backbone
            )
        targets = {name: widths[name] for name in terms}
        self.neck = build_part("neck", neck, grid=grid, embed_dim=width, targets=targets)
        self.set_compiled(compile_blocks)
        self.register_state_dict_pre_hook(_share_statistics)
        self.register_state_dict_post_hook(_describe_state)

    def forward(
        self, inputs: Tensor, data_samples: Any = None, mode: str = "tensor", **stored: Any
    ) -> Any:
        check_choice("mode", mode, ("tensor", "loss", "predict"))
        if mode == "tensor":
            return self.extract_feat(inputs)
        return (self.loss if mode == "loss" else self.predict)(inputs, data_samples, **stored)

    def loss(
        self,
        inputs: Tensor,
        data_samples: Sequence | None = None,
        teacher_outputs: Sequence[Tensor] | None = None,
        momentum_outputs: Sequence[Tensor] | None = None,
    ) -> dict:
        """The weighted terms, which mmengine sums.

        `teacher_outputs` are stored attention and features, which `data_samples` may hold too.
        `momentum_outputs` are the same of the momentum encoder.
        """
        if data_samples and isinstance(data_samples[0], Tensor):
            teacher_outputs = data_samples
        _, _, predictions, targets = self.predict_masked(inputs, teacher_outputs, momentum_outputs)
        return {
            f"loss_{name}": weight * self.head.term(name, predictions[name], targets[name])
            for name, weight in self.loss_weights.items()
        }

    def predict(self, inputs: Tensor, data_samples: Sequence | None = None) -> list:
        """Each sample with its `features`, and then the losses as `ValLoop` takes them."""
        samples = list(data_samples or (DataSample() for _ in inputs))
        for sample, features in zip(samples, self.pooled_features(inputs), strict=True):
            sample.features = features
        with self.fixed_masks():
            return [*samples, BaseDataElement(loss=self.loss(inputs))]

    def pooled_features(self, inputs: Tensor) -> Tensor:
        """The mean of the student's patch tokens, without a mask."""
        tokens = self.backbone(resize(inputs, self.backbone.img_size))[-1]
        return tokens[:, self.backbone.variant.prefix_tokens :].mean(1)

    def predict_masked(
        self,
        inputs: Tensor,
        stored: Sequence[Tensor] | None = None,
        kept: Sequence[Tensor] | None = None,
    ) -> MaskedPrediction:
        images = resize(inputs, self.backbone.img_size)
        with torch.no_grad():
            teacher = stored_output(*stored) if stored else self.ask_teacher(inputs)
            student = stored_output(*kept) if kept else self.ask_momentum(images)
            attention_map = self.masker.mix(
                teacher.attention if teacher else None,
                student.attention if student else None,
                self.mask_alpha,
            )
            mask = self.masker(images, attention_map)
            targets = self._targets(images, teacher, student, mask)
        del teacher, student  # frees their last blocks' activations
        if getattr(self.neck, "masks_in_encoder", False):
            latent = self.backbone.encode_with_placeholders(images, mask, self.neck.mask_token)
        else:
            latent = self.backbone.encode_visible(images, mask.visible)
        return MaskedPrediction(attention_map, mask, self.neck(latent, mask), targets)

    attempt = predict_masked  # its name in the first release

    def ask_teacher(self, inputs: Tensor) -> TeacherOutput | None:
        if self.target_generator is None:
            return None
        return self.target_generator(self.data_preprocessor.normalise.undo(inputs))

    def ask_momentum(self, images: Tensor) -> TeacherOutput | None:
        return self.momentum_encoder(images) if self.momentum_encoder else None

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
        if bf16 and self.target_generator:
            self.target_generator.tower.hold_in_bf16()

    def set_compiled(self, compiled: bool) -> None:
        self.is_compiled = compiled
        for block in self._blocks():
            block._compiled_call_impl = None
            if compiled:
                block.compile(dynamic=False)

    def encoder_weights(self) -> EncoderWeights:
        spec = self.backbone.spec(*self.data_preprocessor.statistics)
        return EncoderWeights(spec, self.backbone.state_dict())

    def describe(self) -> dict[str, Any]:
        """What a checkpoint records about the model; see docs/formats.md."""
        teacher = self.target_generator
        return {
            "format_version": FORMAT_VERSION,
            "encoder": asdict(self.backbone.spec(*self.data_preprocessor.statistics)),
            "model": self.config,
            "teacher": teacher and {"name": teacher.name, "fingerprint": teacher.fingerprint},
        }

    def start_from_stage1(self, state: keys.State, source: Path) -> str:
        """Takes stage 1's student and decoder, and makes the momentum copy."""
        heads = tuple(f"neck.{name}." for name in HEAD_NAMES.values())
        line = load_strictly(self, state, source, optional=("momentum_encoder.", *heads))
        if self.momentum_encoder:
            self.momentum_encoder.reset(self.backbone)
        return line

    def init_weights(self) -> None:
        """Under a runner, `SetupHook` loads stage 1, since only it can tell a resumed run."""
        if under_flexible_runner():
            raise UserError(
                "FlexibleRunner would neither start stage 2 nor update the momentum encoder. "
                "Use mmengine's Runner, or mmpretrain.PretrainRunner."
            )
        if runner := calling_runner():
            runner.register_hook({"type": "mmpretrain.SetupHook"})
        if self.is_init:
            return
        super().init_weights()
        if self.stage1_from and not runner:
            load_stage1(self, self.stage1_from)
        elif self.momentum_encoder:
            self.momentum_encoder.reset(self.backbone)

    def _load_from_state_dict(self, state: dict, prefix: str, metadata: dict, *args: Any) -> None:
        """Takes an encoder file too. A missing momentum encoder is a copy of the student."""
        copy = f"{prefix}momentum_encoder.encoder."
        if not prefix and not any(name.startswith(("backbone.", "neck.")) for name in state):
            load_encoder_into(self, state, metadata)
            state.update(
                {copy + name: state[f"backbone.{name}"] for name in keys.under(copy, state)}
            )
        elif self.momentum_encoder and not keys.under(copy, state):
            state.update({copy + k: v for k, v in keys.under(f"{prefix}backbone.", state).items()})
        super()._load_from_state_dict(state, prefix, metadata, *args)

    def _blocks(self) -> list[nn.Module]:
        blocks = [*self.backbone.layers, *self.neck.decoder_blocks]
        if self.momentum_encoder:
            blocks += self.momentum_encoder.encoder.layers
        if self.target_generator:
            blocks += self.target_generator.tower.blocks
        return blocks


def _describe_state(model: CMTMAE, state: dict, prefix: str, metadata: dict) -> None:
    metadata["cmtmae"] = model.describe()


def _share_statistics(model: CMTMAE, prefix: str, keep_vars: bool) -> None:
    model.backbone.statistics = model.data_preprocessor.statistics
