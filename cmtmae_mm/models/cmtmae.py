"""The self-supervisor for both stages, and for the MAE baseline."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement
from mmpretrain.models import BaseSelfSupervisor
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor, nn

from cmtmae_mm.compat.moved import renamed_arguments
from cmtmae_mm.errors import UserError, check_choice, check_share
from cmtmae_mm.models.decoder import CMTMAEDecoder
from cmtmae_mm.models.encoder import load_encoder_into
from cmtmae_mm.models.head import CMTMAEHead
from cmtmae_mm.models.masker import Mask, Masker
from cmtmae_mm.models.momentum import MomentumEncoder
from cmtmae_mm.models.parts import build_part, build_preprocessor, plain
from cmtmae_mm.models.preprocessor import BatchPreprocessor
from cmtmae_mm.models.stage1 import load_stage1
from cmtmae_mm.models.student import Student
from cmtmae_mm.models.teacher_centre import TeacherCentre
from cmtmae_mm.models.teacher_output import TeacherOutput
from cmtmae_mm.models.teachers import Teacher
from cmtmae_mm.models.terms import LossTerm, Step, VisibleTerm
from cmtmae_mm.models.tokens import resize, with_class_token
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.checkpoints import new_record
from cmtmae_mm.weights.spec import EncoderWeights
from cmtmae_mm.weights.strict import load_strictly

Cached = Sequence[Tensor] | None  # a frozen network's attention and features, if they are stored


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
        rgb_first: Of more than three channels, an RGB teacher sees the first three.
        centre_teacher: Subtract the teacher's mean class token and mean patch token from its
            targets. They are measured on a stage's first crops.
        alpha: The momentum encoder's share of the mask and the loss in stage 2.
        mask_alpha, target_alpha: Override `alpha` for one of the two.
        stage1_from: Stage 1's checkpoint or work folder, from which stage 2 starts.
        compile_blocks: Apply `torch.compile` to each block. Parameter names stay the same.
    """

    backbone: Student
    target_generator: Teacher | None
    masker: Masker
    neck: CMTMAEDecoder
    head: CMTMAEHead
    data_preprocessor: BatchPreprocessor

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
        rgb_first: bool = False,
        centre_teacher: bool = False,
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        check_choice("model.stage", stage, (1, 2))
        student = build_part("backbone", backbone)
        super().__init__(
            backbone=student,
            head=build_part("head", head),
            data_preprocessor=build_preprocessor(data_preprocessor, student.in_channels),
            init_cfg=init_cfg,
        )
        alphas = [alpha if own is None else own for own in (mask_alpha, target_alpha)]
        for value in alphas:
            check_share("model.alpha", value)
        self.stage, self.stage1_from = stage, stage1_from
        self.config = plain({"type": "CMTMAE", **arguments})
        self.mask_alpha, self.target_alpha = alphas if stage == 2 else (0.0, 0.0)
        self.loss_weights = self.head.weights(self.target_alpha)
        for name in self.head.terms.keys() - self.loss_weights.keys():
            self.head.terms[name].requires_grad_(False)  # an idle parameter would break DDP
        self.masker = build_part("masker", masker, grid=student.grid)
        sources, guided = {term.source for term in self.terms}, self.masker.is_guided
        self.rgb_first = rgb_first
        if "teacher" in sources or (guided and self.mask_alpha < 1):
            self.target_generator = self._build_teacher(target_generator)
        self.teacher_centre: TeacherCentre | None = None
        if centre_teacher and "teacher" in sources and self.target_generator:
            self.teacher_centre = TeacherCentre(self.target_generator.width)
        self.momentum_encoder: MomentumEncoder | None = None
        if "momentum" in sources or (guided and self.mask_alpha > 0):
            self.momentum_encoder = build_part(
                "momentum_encoder", momentum_encoder, student=student
            )
        self.neck = self._build_decoder(neck)
        self._has_runner = False
        self.set_compiled(compile_blocks)
        self.register_state_dict_pre_hook(_share_statistics)
        self.register_state_dict_post_hook(_describe_state)

    def _build_teacher(self, config: dict | None) -> Teacher:
        if config is None:
            raise UserError("These settings need a teacher: set model.target_generator.")
        with torch.random.fork_rng(devices=[]):  # one seed, one decoder, whatever the teacher
            teacher = build_part("target_generator", config, grid=self.backbone.grid)
        sees_rgb = self.rgb_first and teacher.in_channels == 3 < self.backbone.in_channels
        if teacher.in_channels != self.backbone.in_channels and not sees_rgb:
            raise UserError(
                f"The teacher takes {teacher.in_channels} channels, and the backbone "
                f"{self.backbone.in_channels}. Choose a teacher of the same input, or set "
                "model.rgb_first=True."
            )
        return teacher

    def _build_decoder(self, config: dict | None) -> CMTMAEDecoder:
        student, teacher = self.backbone, self.target_generator
        widths = {"teacher": teacher.width if teacher else 0, "momentum": student.embed_dims}
        sizes = student.patch_size, student.in_channels
        targets = {t.name: t.width(*sizes, widths.get(t.source or "", 0)) for t in self.terms}
        on_encoder = [term.name for term in self.terms if term.tokens == "visible"]
        if len(on_encoder) == len(targets):
            raise UserError("No loss term has a weight at the hidden patches. Set head.target.")
        if unknown := [name for name, width in targets.items() if not width]:
            raise UserError(f"The loss term {unknown[0]} needs a `source`, or its own `width`.")
        supplied: dict[str, Any] = {"embed_dim": student.embed_dims, "targets": targets}
        if set(on_encoder) - {VisibleTerm.name}:
            supplied["on_encoder"] = on_encoder  # which a subclass of a release does not take
        return build_part("neck", config, grid=student.grid, **supplied)

    @property
    def terms(self) -> list[LossTerm]:
        """Those in use."""
        return [self.head.terms[name] for name in self.loss_weights]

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
        teacher_outputs: Cached = None,
        momentum_outputs: Cached = None,
    ) -> dict[str, Tensor]:
        """The weighted terms, which mmengine sums."""
        if data_samples and isinstance(data_samples[0], Tensor):  # their released place
            teacher_outputs = data_samples
        _, _, predictions, targets = self.predict_masked(inputs, teacher_outputs, momentum_outputs)
        return {
            f"loss_{name}": weight * self.head.term(name, predictions[name], targets[name])
            for name, weight in self.loss_weights.items()
        }

    @renamed_arguments(stored="teacher_outputs", kept="momentum_outputs")
    def predict_masked(
        self, inputs: Tensor, teacher_outputs: Cached = None, momentum_outputs: Cached = None
    ) -> MaskedPrediction:
        """The paper's figure: two frozen networks choose the mask and give the targets."""
        images = resize(inputs, self.backbone.img_size)
        with torch.no_grad():
            teacher = self.ask_teacher(inputs, teacher_outputs)
            momentum = self.ask_momentum(images, momentum_outputs)
            a_t, a_s = (output.attention if output else None for output in (teacher, momentum))
            attention_map = self.masker.mix(a_t, a_s, self.mask_alpha)
            mask = self.masker(images, attention_map)
            targets = self._targets(images, mask, teacher=teacher, momentum=momentum)
        del teacher, momentum  # frees their last blocks' activations
        predictions = self.neck(self._encode(images, mask), mask)
        return MaskedPrediction(attention_map, mask, predictions, targets)

    attempt = predict_masked  # its released name

    def ask_teacher(self, inputs: Tensor, cached: Cached = None) -> TeacherOutput | None:
        if cached:
            return TeacherOutput.of(*cached)
        if not (teacher := self.target_generator):
            return None
        output = teacher(self.data_preprocessor.normalise.undo(inputs)[:, : teacher.in_channels])
        if output.attention.shape[2:] != (patches := math.prod(self.backbone.grid),):
            raise UserError(
                f"The teacher's attention is {tuple(output.attention.shape)}; it must be "
                f"(images, heads, {patches}), on the student's grid."
            )
        return output

    def ask_momentum(self, images: Tensor, cached: Cached = None) -> TeacherOutput | None:
        if cached:
            return TeacherOutput.of(*cached)
        return self.momentum_encoder(images) if self.momentum_encoder else None

    def _encode(self, images: Tensor, mask: Mask) -> Tensor:
        if getattr(self.neck, "masks_in_encoder", False):
            return self.backbone.encode_with_placeholders(images, mask, self.neck.mask_token)
        return self.backbone.encode_visible(images, mask.visible)

    def _targets(self, images: Tensor, mask: Mask, **outputs: Any) -> dict[str, Tensor]:
        """Each network is asked once, for all the tokens that its terms read."""
        rows = {"visible": with_class_token(mask.visible), "hidden": mask.hidden + 1}
        wanted = {(term.source, term.tokens) for term in self.terms}
        features: dict[tuple, Tensor] = {}
        for source, output in outputs.items():
            if own := {(source, kind): rows[kind] for kind in rows if (source, kind) in wanted}:
                found = output.features(tokens := torch.cat([*own.values()], dim=1))
                if source == "teacher" and self.teacher_centre:
                    if not self.teacher_centre.is_measured:  # in a loop without a runner
                        self.teacher_centre.measure(output.all_features())
                    found = self.teacher_centre(found, tokens)
                parts = found.split([each.shape[1] for each in own.values()], dim=1)
                features |= dict(zip(own, parts, strict=True))
        step = partial(Step, images, self.backbone.patch_size, mask)
        return {t.name: t.target(step(features.get((t.source, t.tokens)))) for t in self.terms}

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

    @contextmanager
    def fixed_masks(self) -> Iterator[None]:
        """The same mask noise at every entry. The random stream outside is left as it was."""
        device = self.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(0)
            yield

    @property
    def device(self) -> torch.device:
        return self.neck.mask_token.device

    @property
    def input_size(self) -> tuple[int, int]:
        """The size to crop at: the student's, enlarged to cover the teacher's."""
        (height, width), teacher = self.backbone.img_size, self.target_generator
        scale = max(1, teacher.img_size[0] / height, teacher.img_size[1] / width) if teacher else 1
        return round(scale * height), round(scale * width)

    def set_teacher_precision(self, bf16: bool) -> None:
        if bf16 and self.target_generator:
            self.target_generator.hold_in_bf16()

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
        return new_record(
            self.backbone.spec(*self.data_preprocessor.statistics),
            model=self.config,
            teacher=teacher and {"name": teacher.name, "fingerprint": teacher.fingerprint},
        )

    def start_from_stage1(self, state: keys.State, source: Path) -> str:
        """Takes stage 1's student and decoder, and makes the momentum copy."""
        names = (*state, *self.state_dict())  # the two stages may differ in their terms
        heads = tuple(name for name in names if re.match(r"neck\.\w+_pred\.", name))
        optional = "momentum_encoder.", "head.terms.", "teacher_centre.", *heads
        line = load_strictly(self, state, source, optional)
        if self.momentum_encoder:
            self.momentum_encoder.reset(self.backbone)
        return line

    def join_runner(self, runner: Runner) -> None:
        runner.register_hook({"type": "mmpretrain.SetupHook"})
        self._has_runner = True

    def init_weights(self) -> None:
        """Under a runner, `SetupHook` loads stage 1, since only it can tell a resumed run."""
        if self.is_init:
            return
        super().init_weights()
        if self.stage1_from and not self._has_runner:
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
            blocks += self.target_generator.blocks
        return blocks


def _describe_state(model: CMTMAE, state: dict, prefix: str, metadata: dict) -> None:
    metadata["cmtmae"] = model.describe()


def _share_statistics(model: CMTMAE, prefix: str, keep_vars: bool) -> None:
    model.backbone.note_inputs(model.data_preprocessor.statistics)
