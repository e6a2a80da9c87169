"""What the method asks of the network that it trains."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.logging import print_log
from mmengine.model import BaseModule
from mmengine.runner import Runner
from torch import Tensor

from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.models.architecture import pretrained_in
from cmtmae_mm.models.downstream_checks import StridesHook, check_encoder_inputs
from cmtmae_mm.models.masker import Mask
from cmtmae_mm.models.parts import KeepsArguments, is_ours, registered_name
from cmtmae_mm.models.preprocessor import Statistics, default_statistics, statistics_of
from cmtmae_mm.models.sources import TeacherOutput
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.devices import unwrapped
from cmtmae_mm.weights.checkpoints import Record, new_record
from cmtmae_mm.weights.config_text import parse_config
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.origin import Training
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.spec import EncoderSpec, EncoderWeights, Variant
from cmtmae_mm.weights.strict import load_strictly

BEFORE_BLOCKS = ("patch_embed", "pos_embed", "cls_token", "reg_token", "pre_norm")


class Student(KeepsArguments, BaseModule):
    """The network that pre-training trains, which becomes the encoder.

    A subclass sets the attributes, and writes `encode_visible` and `forward_with_attention`.
    It takes `img_size`, `patch_size` and `init_cfg`, and `in_channels` if that may differ from 3.
    It is initialised when built. Encoder files record its other arguments, to build it again.
    """

    img_size: tuple[int, int]
    patch_size: int
    embed_dims: int
    layers: Any  # its blocks, as a ModuleList, which `compile_blocks` compiles one by one
    ln1: Any  # its last layer, a LayerNorm
    in_channels = 3

    variant = Variant()
    is_init: bool
    loaded_spec: EncoderSpec | None = None  # of the file that its weights came from
    origin: tuple[Training, ...] = ()  # the runs that made it, once a run is pre-training it
    # The arguments that the spec holds, and those that leave the features as they are.
    _UNRECORDED: tuple[str, ...] = ("img_size", "patch_size", "in_channels", "init_cfg")
    _statistics: Statistics | None = None
    _reading: ImageOptions | None = None

    def __init__(self, init_cfg: dict | None = None, **options: Any) -> None:
        super().__init__(init_cfg=init_cfg, **options)
        self.register_state_dict_post_hook(_record_student)

    def encode_visible(self, images: Tensor, visible: Tensor) -> Tensor:
        """Returns the class token and the `visible` patches, after `ln1`: (B * R, 1 + V, D).

        `visible` has R rows for each image. No other patch may be read.
        """
        raise NotImplementedError

    def forward_with_attention(self, images: Tensor, head: Callable = lambda x: x) -> TeacherOutput:
        """Sees the whole image. The features are `head` of the tokens before `ln1`."""
        raise NotImplementedError

    def encode_with_placeholders(self, images: Tensor, mask: Mask, token: Tensor) -> Tensor:
        """Is `encode_visible` with `token` at each hidden patch: (B * R, 1 + V + M, D)."""
        raise UserError(f"{type(self).__name__} takes no mask tokens. Unset neck.masks_in_encoder.")

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Returns outputs of which the last is all tokens of the whole image, after `ln1`."""
        return (self.forward_with_attention(images, self.ln1).all_features(),)

    @property
    def grid(self) -> Grid:
        return self.img_size[0] // self.patch_size, self.img_size[1] // self.patch_size

    def get_layer_depth(self, param_name: str, prefix: str = "") -> tuple[int, int]:
        """Returns a parameter's depth and the number of depths, for layer decay."""
        depths = len(self.layers) + 2  # one before the blocks, and one after them
        if param_name.startswith(prefix):
            part, *rest = param_name.removeprefix(prefix).split(".")
            if part in BEFORE_BLOCKS:
                return 0, depths
            if part == "layers":
                return 1 + int(rest[0]), depths
        return depths - 1, depths

    def join_runner(self, runner: Runner) -> None:
        """Adds the checks that it needs as the backbone of another model than `CMTMAE`."""
        preprocessor = unwrapped(runner.model).data_preprocessor
        self.note_inputs(statistics_of(preprocessor, self.in_channels))
        runner.register_hook(EncoderInputsHook(self))
        runner.register_hook(StridesHook())

    def note_inputs(
        self, statistics: Statistics | None = None, reading: ImageOptions | None = None
    ) -> None:
        """Notes, for `spec`, how the model around it normalises and how its images are read."""
        self._statistics = statistics or self._statistics
        self._reading = reading or self._reading

    def spec(self, mean: Sequence[float] = (), std: Sequence[float] = ()) -> EncoderSpec:
        """Describes it, with the inputs that were given, or noted, or in the file it came from."""
        statistics = Statistics(tuple(mean), tuple(std)) if len(mean) else self._statistics
        reading, origin = self._reading, self.origin
        trained_on = start = ""
        if self.loaded_spec:
            statistics = statistics or Statistics(self.loaded_spec.mean, self.loaded_spec.std)
            reading = reading or self.loaded_spec.reading
            origin = origin or self.loaded_spec.origin
            trained_on = self.loaded_spec.trained_on
            start = self.loaded_spec.start
        statistics = statistics or default_statistics(self.in_channels)
        return EncoderSpec(
            width=self.embed_dims,
            depth=len(self.layers),
            heads=None,
            mlp_width=0,
            patch_size=self.patch_size,
            grid=self.grid,
            mean=tuple(statistics.mean),
            std=tuple(statistics.std),
            reading=reading or ImageOptions(),
            channels=self.in_channels,
            student=self._type_and_options(),
            trained_on=trained_on,
            start=start,
            origin=origin,
        )

    def _type_and_options(self) -> dict[str, Any] | None:
        """Returns what builds a user's student again. Ours need nothing beyond the spec."""
        if is_ours(self):
            return None
        options = {
            name: value for name, value in self.arguments.items() if name not in self._UNRECORDED
        }
        return {"type": registered_name(self), "options": options}

    def init_weights(self) -> None:
        """Only loads what a `Pretrained` `init_cfg` names."""
        if self.init_cfg and not self.is_init:
            source, prefix = pretrained_in(self.init_cfg)
            summary = self.load_pretrained(read_encoder(source, prefix), source)
            print_log(summary, "current")
        self.is_init = True

    def load_pretrained(self, weights: EncoderWeights, source: str | Path) -> str:
        """Takes every tensor, and returns a line for the log."""
        self.accept(weights.spec, source)
        return load_strictly(self, weights.state, source)

    def accept(self, spec: EncoderSpec, source: str | Path) -> None:
        """Notes the encoder that is being loaded, and checks what the shapes cannot show."""
        saved = spec.student
        configured = self._type_and_options() or {}
        if saved and saved != configured:
            warn(
                f"{source} was trained as {saved['type']} with {saved['options']}, and the config "
                f"has {type(self).__name__} with {configured.get('options', {})}."
            )
        self.loaded_spec = spec

    def _load_from_state_dict(self, state: dict, prefix: str, metadata: dict, *args: Any) -> None:
        if "cmtmae" in metadata:
            self.loaded_spec = Record.of(metadata["cmtmae"], "The checkpoint").encoder
        super()._load_from_state_dict(state, prefix, metadata, *args)


def _record_student(student: Student, state: dict, prefix: str, metadata: dict) -> None:
    """Every runner's checkpoint keeps a module's metadata, so any of them is an ENCODER."""
    metadata["cmtmae"] = new_record(student.spec())


class EncoderInputsHook(Hook):
    """Checks a downstream run's inputs against the encoder that the student has loaded."""

    priority = "HIGHEST"

    def __init__(self, student: Student) -> None:
        self.student = student
        self.checkpoint_config: dict[str, Any] = {}

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self.checkpoint_config = parse_config(checkpoint.get("meta", {}).get("cfg", ""))

    def before_train(self, runner: Runner) -> None:
        self._check(runner, "train")
        self._check(runner, "val")

    def before_val(self, runner: Runner) -> None:
        self._check(runner, "val")

    def before_test(self, runner: Runner) -> None:
        self._check(runner, "test")

    def _check(self, runner: Runner, split: str) -> None:
        if self.student.loaded_spec:
            check_encoder_inputs(self.student.loaded_spec, runner, split, self.checkpoint_config)
