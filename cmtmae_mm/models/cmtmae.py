"""The method's training step, for both stages and for the MAE baseline."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor

from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.models.encoder import load_encoder_into
from cmtmae_mm.models.loss import Step
from cmtmae_mm.models.masker import Mask, Tokens
from cmtmae_mm.models.networks import MOMENTUM_PREFIX, STUDENT_PREFIX, Networks
from cmtmae_mm.models.parts import plain
from cmtmae_mm.models.readings import LITERAL, readings_for
from cmtmae_mm.models.schedules import Scheduled
from cmtmae_mm.models.sources import MOMENTUM, TEACHER, Crops, TeacherOutput, stored_key
from cmtmae_mm.models.stage1 import load_stage1
from cmtmae_mm.models.tokens import resize
from cmtmae_mm.weights import keys
from cmtmae_mm.weights.checkpoints import new_record
from cmtmae_mm.weights.spec import EncoderSpec, EncoderWeights


class MaskedPrediction(NamedTuple):
    """One masked pass of the student. Both dicts are keyed by loss term."""

    attention_map: Tensor | None
    mask: Mask
    predictions: dict[str, Tensor]
    targets: dict[str, Tensor]


@MODELS.register_module()
class CMTMAE(Networks):
    """Masked feature prediction, guided by a frozen teacher and, in stage 2, a momentum encoder.

    Args:
        backbone: The student.
        neck: The decoder.
        head: The terms of the loss.
        target_generator: The teacher whose name is `teacher`.
        alpha: The momentum encoder's share of the mask and the loss in stage 2. It may be a
            schedule. By default it is the paper's 0.3, or rises to that.
        mask_alpha, target_alpha: Override `alpha` for one of the two.
        compile_blocks: Apply `torch.compile` to the blocks, the heads and the losses. With `auto`,
            a runner does so for a long run on a GPU.
        stage1_from: Stage 1's checkpoint or work folder, from which stage 2 starts.
        rgb_first: Of more than three channels, an RGB teacher sees the first three.
        centre_teacher: Subtract a teacher's mean class token and mean patch token from its targets.
        teachers: The configs of further teachers, by the names that terms or the masker ask for.
        suit_mini: Under CLIP, give a `mini` student the defaults that did best at its size.
        scale_teacher: After centring, scale each channel to one deviation. With `auto`, only for a
            teacher that has outlier channels.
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
        readings = readings_for(backbone, target_generator, suit_mini)
        if alpha is None:
            alpha = readings.alpha
        if readings is not LITERAL:
            target_generator = {**readings.teacher, **(target_generator or {})}
            momentum_encoder = {**readings.momentum_encoder, **(momentum_encoder or {})}
        settings: dict[str, Any] = {
            "backbone": backbone,
            "neck": neck,
            "head": head,
            "target_generator": target_generator,
            "masker": masker,
            "momentum_encoder": momentum_encoder,
            "stage": stage,
            "alpha": alpha,
            "mask_alpha": mask_alpha,
            "target_alpha": target_alpha,
            "compile_blocks": compile_blocks,
            "data_preprocessor": data_preprocessor,
            "init_cfg": init_cfg,
            "rgb_first": rgb_first,
            "centre_teacher": centre_teacher,
            "teachers": teachers,
            "scale_teacher": scale_teacher,
        }
        super().__init__(**settings)
        # Checkpoints record this, with the readings that were chosen.
        self.config = plain(
            {"type": "CMTMAE", **settings, "stage1_from": stage1_from, "suit_mini": suit_mini}
        )
        self.stage1_from = stage1_from
        self._has_runner = False
        self.register_state_dict_pre_hook(_share_statistics)
        self.register_state_dict_post_hook(_record_model)

    # The training step

    def forward(
        self, inputs: Tensor, data_samples: Any = None, mode: str = "tensor", **stored: Any
    ) -> Any:
        check_choice("mode", mode, ("tensor", "loss", "predict"))
        if mode == "loss":
            return self.loss(inputs, data_samples, **stored)
        if mode == "predict":
            return self.predict(inputs, data_samples, **stored)
        return self.extract_feat(inputs)

    def loss(
        self, inputs: Tensor, data_samples: Sequence | None = None, **stored: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        """Returns the weighted terms, which mmengine sums."""
        masked = self.predict_masked(inputs, **stored)
        losses = {}
        for name, weight in self.loss_weights.items():
            term = self.head.term(name, masked.predictions[name], masked.targets[name])
            losses[f"loss_{name}"] = weight * term
        return losses

    def predict_masked(self, inputs: Tensor, **stored: Sequence[Tensor]) -> MaskedPrediction:
        """Runs the paper's figure: frozen networks choose the mask and give the targets."""
        crops = self.crops(inputs)
        images = crops.for_student

        with torch.no_grad():
            # The teacher and the momentum encoder see the whole image.
            outputs = {name: self.ask(name, crops, **stored) for name in self.sources}
            # Collaborative masking: their mixed attention chooses the mask.
            attention_map = self._mixed_map(outputs)
            mask = self.masker(images, attention_map)
            # Collaborative targets: their features at the hidden patches.
            targets = self._targets(images, mask, outputs)
        del outputs, crops  # frees the activations of the sources' last blocks

        # The student encodes the visible patches, and the decoder predicts the targets.
        latent = self._encode(images, mask)
        predictions = self.neck(latent, mask)
        return MaskedPrediction(attention_map, mask, predictions, targets)

    def crops(self, inputs: Tensor) -> Crops:
        return Crops(inputs, self.data_preprocessor.normalise, self.backbone.img_size)

    def ask(self, source: str, crops: Crops, **stored: Sequence[Tensor]) -> TeacherOutput:
        """Returns a source's stored outputs if the batch has them, and otherwise runs it."""
        if stored_key(source) in stored:
            attention, features = stored[stored_key(source)]
            return TeacherOutput.of(attention, features)
        output = self.sources[source].look_at(crops)
        if output.attention.shape[2:] != (self.masker.patches,):
            raise UserError(
                f"The {source}'s attention is {tuple(output.attention.shape)}; it must be "
                f"(images, heads, {self.masker.patches}), on the student's grid."
            )
        return output

    def _mixed_map(self, outputs: dict[str, TeacherOutput]) -> Tensor | None:
        alpha = self.mask_alpha
        for name in self.masker.guides(alpha):
            if name not in outputs:
                raise _not_built(f"the {name}'s map", alpha)
        attention = {name: output.attention for name, output in outputs.items()}
        return self.masker.mix(attention.get(self.masker.source), attention.get(MOMENTUM), alpha)

    def _targets(
        self, images: Tensor, mask: Mask, outputs: dict[str, TeacherOutput]
    ) -> dict[str, Tensor]:
        """Returns each term's target. A source is asked once, for all that its terms read."""
        source_features = {}
        for source, output in outputs.items():
            tokens = self._tokens_read_from(source)
            if tokens:
                source_features[source] = self._centred_features(source, output, mask.rows(tokens))
        targets = {}
        for term in self.terms:
            features = None
            if term.source:
                features = mask.select(source_features[term.source], term.tokens)
            targets[term.name] = term.target(Step(images, self.backbone.patch_size, mask, features))
        return targets

    def _tokens_read_from(self, source: str) -> Tokens | None:
        kinds = {term.tokens for term in self.terms if term.source == source}
        if not kinds:
            return None
        return kinds.pop() if len(kinds) == 1 else "all"

    def _centred_features(self, source: str, output: TeacherOutput, rows: Tensor) -> Tensor:
        centre = self.centres.get(source)
        if centre is None:
            return output.features(rows)
        if not centre.is_measured:  # in a loop without a runner
            centre.measure(output.all_features())
        return centre(output.features(rows), rows)

    def _encode(self, images: Tensor, mask: Mask) -> Tensor:
        if self.neck.masks_in_encoder:
            return self.backbone.encode_with_placeholders(images, mask, self.neck.mask_token)
        return self.backbone.encode_visible(images, mask.visible)

    @property
    def loss_weights(self) -> dict[str, float]:
        """The weight of each term in use, at this step."""
        weights = self.head.weights(self.target_alpha)
        in_use = [term.name for term in self.terms]
        for name in weights:
            if name not in in_use:
                raise _not_built(f"the {name} term", self.target_alpha)
        return {name: weights.get(name, 0.0) for name in in_use}

    # Validation

    def predict(self, inputs: Tensor, data_samples: Sequence | None = None) -> list:
        """Returns each sample with its `features`, and then the losses as `ValLoop` takes them."""
        samples = list(data_samples) if data_samples else [DataSample() for _ in inputs]
        for sample, features in zip(samples, self.pooled_features(inputs), strict=True):
            sample.features = features
        with self.fixed_masks():
            losses = self.loss(inputs)
        return [*samples, BaseDataElement(loss=losses)]

    def pooled_features(self, inputs: Tensor) -> Tensor:
        """Returns the mean of the student's patch tokens, without a mask."""
        tokens = self.backbone(resize(inputs, self.backbone.img_size))[-1]
        return tokens[:, self.backbone.variant.prefix_tokens :].mean(1)

    @contextmanager
    def fixed_masks(self) -> Iterator[None]:
        """Gives the same mask noise at every entry, and leaves the random stream outside alone."""
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(devices=gpus):
            torch.manual_seed(0)
            yield

    # Starting, saving and loading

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

    def encoder_weights(self) -> EncoderWeights:
        return EncoderWeights(self._encoder_spec(), self.backbone.state_dict())

    def describe(self) -> dict[str, Any]:
        """Returns what a checkpoint records about the model; see docs/formats.md."""
        teachers = {
            name: {"name": teacher.name, "fingerprint": teacher.fingerprint}
            for name, teacher in self.teachers.items()
        }
        main_teacher = teachers.pop(TEACHER, None)
        return new_record(
            self._encoder_spec(), model=self.config, teacher=main_teacher, teachers=teachers
        )

    def _encoder_spec(self) -> EncoderSpec:
        mean, std = self.data_preprocessor.statistics
        return self.backbone.spec(mean, std)

    def _load_from_state_dict(self, state: dict, prefix: str, metadata: dict, *args: Any) -> None:
        """Takes an encoder file too. A missing momentum encoder is a copy of the student."""
        student, momentum = prefix + STUDENT_PREFIX, prefix + MOMENTUM_PREFIX
        has_parts = any(name.startswith((STUDENT_PREFIX, "neck.")) for name in state)
        is_encoder_file = not prefix and not has_parts
        lacks_momentum = is_encoder_file or not keys.under(momentum, state)
        if is_encoder_file:
            load_encoder_into(self, state, metadata)
        if self.momentum_encoder and lacks_momentum:
            for name, tensor in keys.under(student, state).items():
                state[momentum + name] = tensor
        super()._load_from_state_dict(state, prefix, metadata, *args)


def _not_built(part: str, alpha: float) -> UserError:
    return UserError(
        f"An alpha of {alpha:g} needs {part}, which the config's alpha left out of this run.\n"
        "In the config, give alpha a value between 0 and 1, or a schedule."
    )


def _share_statistics(model: CMTMAE, prefix: str, keep_vars: bool) -> None:
    """Tells the student the normalisation, before it writes its record into the state."""
    model.backbone.note_inputs(model.data_preprocessor.statistics)


def _record_model(model: CMTMAE, state: dict, prefix: str, metadata: dict) -> None:
    metadata["cmtmae"] = model.describe()
