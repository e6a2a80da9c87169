"""The self-supervisor for both stages, and for the MAE baseline."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement
from mmpretrain.models import BaseSelfSupervisor
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor

from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.models.decoder import Decoder
from cmtmae_mm.models.encoder import load_encoder_into
from cmtmae_mm.models.loss import CMTMAEHead, LossTerm, Step
from cmtmae_mm.models.masker import Mask, Masker, Tokens
from cmtmae_mm.models.momentum import MomentumEncoder
from cmtmae_mm.models.parts import build_part, build_preprocessor, plain
from cmtmae_mm.models.preprocessor import BatchPreprocessor
from cmtmae_mm.models.readings import LITERAL, readings_for
from cmtmae_mm.models.schedules import Alphas, Scheduled
from cmtmae_mm.models.sources import (
    MOMENTUM,
    TEACHER,
    Crops,
    TargetSource,
    TeacherCentre,
    TeacherOutput,
    stored_key,
)
from cmtmae_mm.models.stage1 import load_stage1
from cmtmae_mm.models.student import Student
from cmtmae_mm.models.teachers import Teacher
from cmtmae_mm.models.tokens import resize
from cmtmae_mm.runtime.compiling import set_compiled
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.checkpoints import new_record
from cmtmae_mm.weights.spec import EncoderWeights


class MaskedPrediction(NamedTuple):
    """One masked pass of the student. Both dicts are keyed by loss term."""

    attention_map: Tensor | None
    mask: Mask
    predictions: dict[str, Tensor]
    targets: dict[str, Tensor]


@MODELS.register_module()
class CMTMAE(Alphas, BaseSelfSupervisor):
    """Masked feature prediction, guided by a frozen teacher and, in stage 2, a momentum encoder.

    A part that the settings give no weight in the whole stage is not built.

    Args:
        target_generator: The teacher whose name is `teacher`.
        teachers: The configs of further teachers, by the names that terms or the masker ask for.
        rgb_first: Of more than three channels, an RGB teacher sees the first three.
        centre_teacher: Subtract a teacher's mean class token and mean patch token from its targets.
        scale_teacher: Then scale each channel to one deviation. With `auto`, only for a teacher
            that has outlier channels.
        alpha: The momentum encoder's share of the mask and the loss in stage 2. It may be a
            schedule. By default it is the paper's 0.3, or rises to that.
        mask_alpha, target_alpha: Override `alpha` for one of the two.
        suit_mini: Under CLIP, give a `mini` student the defaults that did best at its size.
        stage1_from: Stage 1's checkpoint or work folder, from which stage 2 starts.
        compile_blocks: Apply `torch.compile` to the blocks, the heads and the losses. With `auto`,
            a runner does so for a long run on a GPU.
    """

    backbone: Student
    target_generator: Teacher | None
    masker: Masker
    neck: Decoder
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
        alpha: Scheduled | None = None,
        mask_alpha: Scheduled | None = None,
        target_alpha: Scheduled | None = None,
        compile_blocks: bool | str = "auto",
        data_preprocessor: dict | None = None,
        init_cfg: dict | list[dict] | None = None,
        stage1_from: str | None = None,
        rgb_first: bool = False,
        centre_teacher: bool = True,
        teachers: dict[str, dict] | None = None,
        suit_mini: bool = True,
        scale_teacher: bool | str = "auto",
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        readings = readings_for(backbone, target_generator, suit_mini)
        arguments["alpha"] = alpha = readings.alpha if alpha is None else alpha
        if readings is not LITERAL:  # checkpoints record what was chosen
            target_generator = {**readings.teacher, **(target_generator or {})}
            momentum_encoder = {**readings.momentum_encoder, **(momentum_encoder or {})}
            arguments.update(target_generator=target_generator, momentum_encoder=momentum_encoder)
        check_choice("model.stage", stage, (1, 2))
        check_choice("model.compile_blocks", compile_blocks, ("auto", True, False))
        check_choice("model.scale_teacher", scale_teacher, ("auto", True, False))
        if scale_teacher is True and not centre_teacher:
            raise UserError("model.scale_teacher=True needs model.centre_teacher=True.")
        student = build_part("backbone", backbone)
        super().__init__(
            backbone=student,
            head=build_part("head", head),
            data_preprocessor=build_preprocessor(data_preprocessor, student.in_channels),
            init_cfg=init_cfg,
        )
        self.config = plain({"type": "CMTMAE", **arguments})
        self.stage, self.stage1_from, self.rgb_first = stage, stage1_from, rgb_first
        self.alpha, self.mask_alpha, self.target_alpha = alpha, mask_alpha, target_alpha
        self.terms = self._terms_in_use()
        self.masker = build_part("masker", masker, grid=student.grid)
        self.momentum_encoder: MomentumEncoder | None = None
        self._build_sources(target_generator, teachers or {}, momentum_encoder, centre_teacher)
        self.neck = self._build_decoder(neck)
        self._has_runner = False
        self.set_compiled(compile_blocks is True)
        self.register_state_dict_pre_hook(_share_statistics)
        self.register_state_dict_post_hook(_describe_state)

    def _terms_in_use(self) -> list[LossTerm]:
        weighted = {
            name for alpha in self.planned("target_alpha") for name in self.head.weights(alpha)
        }
        for name in self.head.terms.keys() - weighted:
            self.head.terms[name].requires_grad_(False)  # an idle parameter would break DDP
        return [term for name, term in self.head.terms.items() if name in weighted]

    def _build_sources(
        self, teacher: dict | None, further: dict[str, dict], momentum: dict | None, centre: bool
    ) -> None:
        """Builds those that a term or the masker reads, and a centre for each teacher's targets."""
        self._check_source_names(further)
        give_targets = {term.source for term in self.terms}
        give_maps = {name for alpha in self.planned("mask_alpha") for name in self._guides(alpha)}
        for name, config in {TEACHER: teacher, **further}.items():
            if name in give_targets | give_maps:
                built = self._build_teacher(config)
                setattr(self, "target_generator" if name == TEACHER else f"{name}_teacher", built)
                if centre and name in give_targets:
                    scale = self.config["scale_teacher"]
                    self.add_module(f"{name}_centre", TeacherCentre(built.width, scale))
        if MOMENTUM in give_targets | give_maps:
            self.momentum_encoder = build_part("momentum_encoder", momentum, student=self.backbone)

    def _check_source_names(self, further: dict[str, dict]) -> None:
        named = {term.source for term in self.head.terms.values()} | {self.masker.source}
        is_named = isinstance(further, dict) and all(isinstance(c, dict) for c in further.values())
        if (
            not is_named
            or not all(name.isidentifier() for name in further)
            or further.keys() & {TEACHER, MOMENTUM}
        ):
            raise UserError(
                "model.teachers has a config for each name, as in dict(dino=dict(type='ViTTeacher'"
                ", ...)). A name is one word, and neither teacher nor momentum."
            )
        for term in self.head.terms.values():
            if term.source is not None:
                check_choice(
                    f"The {term.name} term's source", term.source, (TEACHER, MOMENTUM, *further)
                )
        check_choice("masker.source", self.masker.source, (TEACHER, *further))
        for name in further.keys() - named:
            raise UserError(
                f"Nothing reads the teacher {name}. Add dict(type='FeatureTerm', source={name!r}) "
                "to model.head.terms."
            )

    def _guides(self, alpha: float) -> list[str]:
        """The sources whose maps have a weight in the mask at this alpha."""
        weights = {self.masker.source: 1 - alpha, MOMENTUM: alpha} if self.masker.is_guided else {}
        return [name for name, weight in weights.items() if weight > 0]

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

    def _build_decoder(self, config: dict | None) -> Decoder:
        if all(term.tokens == "visible" for term in self.terms):
            raise UserError("No loss term has a weight at the hidden patches. Set head.target.")
        student, widths = self.backbone, []
        for term in self.terms:
            features = self.sources[term.source].width if term.source else 0
            widths.append(term.width(student.patch_size, student.in_channels, features))
            if not widths[-1]:
                raise UserError(f"The loss term {term.name} needs a `source`, or its own `width`.")
        decoder = build_part("neck", config, grid=student.grid, embed_dim=student.embed_dims)
        if not isinstance(decoder, Decoder):
            raise UserError(f"model.neck is a {type(decoder).__name__}, which must be a Decoder.")
        decoder.add_heads(self.terms, widths, student.embed_dims)
        return decoder

    @property
    def teachers(self) -> dict[str, Teacher]:
        """Those that were built, by name."""
        further = self.config["teachers"] or {}
        found = {name: getattr(self, f"{name}_teacher", None) for name in further}
        found = {TEACHER: self.target_generator, **found}
        return {name: teacher for name, teacher in found.items() if teacher}

    @property
    def sources(self) -> dict[str, TargetSource]:
        momentum = {MOMENTUM: self.momentum_encoder} if self.momentum_encoder else {}
        return {**self.teachers, **momentum}

    def teacher_names(self) -> str:
        """For a log or a report."""
        return " and ".join(teacher.name for teacher in self.teachers.values()) or "none"

    @property
    def centres(self) -> dict[str, TeacherCentre]:
        """Of the teachers whose targets are centred, by name."""
        found = {name: getattr(self, f"{name}_centre", None) for name in self.teachers}
        return {name: centre for name, centre in found.items() if centre}

    def set_progress(self, progress: float) -> None:
        """Moves every schedule to this share of the stage. A runner does so before each step."""
        self.progress = self.masker.progress = progress
        if self.momentum_encoder:
            self.momentum_encoder.progress = progress

    @property
    def loss_weights(self) -> dict[str, float]:
        """Of the terms in use, at this step."""
        weights = self.head.weights(self.target_alpha)
        in_use = {term.name: weights.pop(term.name, 0.0) for term in self.terms}
        if weights:
            raise _not_built(f"the {next(iter(weights))} term", self.target_alpha)
        return in_use

    def forward(
        self, inputs: Tensor, data_samples: Any = None, mode: str = "tensor", **stored: Any
    ) -> Any:
        check_choice("mode", mode, ("tensor", "loss", "predict"))
        if mode == "tensor":
            return self.extract_feat(inputs)
        return (self.loss if mode == "loss" else self.predict)(inputs, data_samples, **stored)

    def loss(
        self, inputs: Tensor, data_samples: Sequence | None = None, **stored: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        """The weighted terms, which mmengine sums."""
        _, _, predictions, targets = self.predict_masked(inputs, **stored)
        return {
            f"loss_{name}": weight * self.head.term(name, predictions[name], targets[name])
            for name, weight in self.loss_weights.items()
        }

    def predict_masked(self, inputs: Tensor, **stored: Sequence[Tensor]) -> MaskedPrediction:
        """The paper's figure: frozen networks choose the mask and give the targets."""
        crops = self.crops(inputs)
        images = crops.for_student
        with torch.no_grad():
            outputs = {name: self.ask(name, crops, **stored) for name in self.sources}
            attention_map = self._mixed_map(outputs)
            mask = self.masker(images, attention_map)
            targets = self._targets(images, mask, outputs)
        del outputs, crops  # frees the sources' last blocks' activations
        predictions = self.neck(self._encode(images, mask), mask)
        return MaskedPrediction(attention_map, mask, predictions, targets)

    def crops(self, inputs: Tensor) -> Crops:
        return Crops(inputs, self.data_preprocessor.normalise, self.backbone.img_size)

    def ask(self, source: str, crops: Crops, **stored: Sequence[Tensor]) -> TeacherOutput:
        """That source's stored outputs if the batch has them, and otherwise its own."""
        if stored_key(source) in stored:
            return TeacherOutput.of(*stored[stored_key(source)])
        output = self.sources[source].look_at(crops)
        if output.attention.shape[2:] != (self.masker.patches,):
            raise UserError(
                f"The {source}'s attention is {tuple(output.attention.shape)}; it must be "
                f"(images, heads, {self.masker.patches}), on the student's grid."
            )
        return output

    def _mixed_map(self, outputs: dict[str, TeacherOutput]) -> Tensor | None:
        for name in self._guides(self.mask_alpha):
            if name not in outputs:
                raise _not_built(f"the {name}'s map", self.mask_alpha)
        maps = {name: output.attention for name, output in outputs.items()}
        return self.masker.mix(maps.get(self.masker.source), maps.get(MOMENTUM), self.mask_alpha)

    def _encode(self, images: Tensor, mask: Mask) -> Tensor:
        if self.neck.masks_in_encoder:
            return self.backbone.encode_with_placeholders(images, mask, self.neck.mask_token)
        return self.backbone.encode_visible(images, mask.visible)

    def _targets(
        self, images: Tensor, mask: Mask, outputs: dict[str, TeacherOutput]
    ) -> dict[str, Tensor]:
        """Each source is asked once, for all the tokens that its terms read."""
        features = {}
        for source, output in outputs.items():
            kinds = {term.tokens for term in self.terms if term.source == source}
            if kinds:
                tokens: Tokens = kinds.pop() if len(kinds) == 1 else "all"
                features[source] = self._centred(source, output, mask.rows(tokens))
        targets = {}
        for term in self.terms:
            read = mask.select(features[term.source], term.tokens) if term.source else None
            targets[term.name] = term.target(Step(images, self.backbone.patch_size, mask, read))
        return targets

    def _centred(self, source: str, output: TeacherOutput, rows: Tensor) -> Tensor:
        centre = self.centres.get(source)
        if centre is None:
            return output.features(rows)
        if not centre.is_measured:  # in a loop without a runner
            centre.measure(output.all_features())
        return centre(output.features(rows), rows)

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
        return next(self.backbone.parameters()).device

    @property
    def input_size(self) -> tuple[int, int]:
        """The size to crop at: the student's, enlarged to cover every teacher's."""
        height, width = self.backbone.img_size
        sizes = [teacher.img_size for teacher in self.teachers.values()]
        scale = max([1, *(max(rows / height, columns / width) for rows, columns in sizes)])
        return round(scale * height), round(scale * width)

    def set_teacher_precision(self, bf16: bool) -> None:
        if bf16:
            for teacher in self.teachers.values():
                teacher.hold_in_bf16()

    def set_compiled(self, compiled: bool) -> None:
        self.is_compiled = compiled
        sizes_vary = self.masker.ratio_schedule.varies
        blocks = [*self.backbone.layers, *getattr(self.neck, "decoder_blocks", ())]
        if self.momentum_encoder:
            blocks += self.momentum_encoder.encoder.layers
        set_compiled(self, blocks, compiled, sizes_vary)
        for teacher in self.teachers.values():
            set_compiled(teacher.tower, teacher.blocks, compiled, sizes_vary)

    def encoder_weights(self) -> EncoderWeights:
        spec = self.backbone.spec(*self.data_preprocessor.statistics)
        return EncoderWeights(spec, self.backbone.state_dict())

    def describe(self) -> dict[str, Any]:
        """What a checkpoint records about the model; see docs/formats.md."""
        teachers = {
            name: {"name": teacher.name, "fingerprint": teacher.fingerprint}
            for name, teacher in self.teachers.items()
        }
        return new_record(
            self.backbone.spec(*self.data_preprocessor.statistics),
            model=self.config,
            teacher=teachers.pop(TEACHER, None),
            teachers=teachers,
        )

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


def _not_built(part: str, alpha: float) -> UserError:
    return UserError(
        f"An alpha of {alpha:g} needs {part}, which the config's alpha left out of this run.\n"
        "In the config, give alpha a value between 0 and 1, or a schedule."
    )


def _describe_state(model: CMTMAE, state: dict, prefix: str, metadata: dict) -> None:
    metadata["cmtmae"] = model.describe()


def _share_statistics(model: CMTMAE, prefix: str, keep_vars: bool) -> None:
    model.backbone.note_inputs(model.data_preprocessor.statistics)
