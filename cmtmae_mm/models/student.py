"""What the method asks of the network that it trains."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mmengine.logging import print_log
from mmengine.model import BaseModule
from mmengine.runner import Runner
from torch import Tensor

from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.models.architecture import pretrained_in
from cmtmae_mm.models.downstream_checks import EncoderInputsHook, StridesHook
from cmtmae_mm.models.masker import Mask
from cmtmae_mm.models.parts import KeepsArguments, is_ours, registered_name
from cmtmae_mm.models.preprocessor import Statistics, default_statistics, statistics_of
from cmtmae_mm.models.sources import TeacherOutput
from cmtmae_mm.runtime.console import warn
from cmtmae_mm.runtime.devices import unwrapped
from cmtmae_mm.weights.checkpoints import Record, new_record
from cmtmae_mm.weights.encoder_file import read_encoder
from cmtmae_mm.weights.origin import Training
from cmtmae_mm.weights.positions import Grid
from cmtmae_mm.weights.spec import EncoderSpec, EncoderWeights, Variant
from cmtmae_mm.weights.strict import load_strictly

EMBEDDINGS = ("patch_embed", "pos_embed", "cls_token", "reg_token", "pre_norm")


class Student(KeepsArguments, BaseModule):
    """A subclass sets the attributes and writes the two methods that raise NotImplementedError.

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
    origin: tuple[Training, ...] = ()  # once it is being pre-trained; until then, that file's
    # The arguments that the spec holds, and those that leave the features as they are.
    _UNRECORDED: tuple[str, ...] = ("img_size", "patch_size", "in_channels", "init_cfg")
    _statistics: Statistics | None = None
    _reading: ImageOptions | None = None

    def __init__(self, init_cfg: dict | None = None, **options: Any) -> None:
        super().__init__(init_cfg=init_cfg, **options)
        self.register_state_dict_post_hook(_describe_state)

    def encode_visible(self, images: Tensor, visible: Tensor) -> Tensor:
        """The class token and the `visible` patches, after `ln1`: (B * R, 1 + V, D).

        `visible` has R rows for each image. No other patch may be read.
        """
        raise NotImplementedError

    def forward_with_attention(self, images: Tensor, head: Callable = lambda x: x) -> TeacherOutput:
        """Of the whole image. The features are `head` of the tokens before `ln1`."""
        raise NotImplementedError

    def encode_with_placeholders(self, images: Tensor, mask: Mask, token: Tensor) -> Tensor:
        """As `encode_visible`, followed by `token` at each hidden patch: (B * R, 1 + V + M, D)."""
        raise UserError(f"{type(self).__name__} takes no mask tokens. Unset neck.masks_in_encoder.")

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """The last entry is all tokens of the whole image, after `ln1`."""
        return (self.forward_with_attention(images, self.ln1).all_features(),)

    @property
    def grid(self) -> Grid:
        return self.img_size[0] // self.patch_size, self.img_size[1] // self.patch_size

    def get_layer_depth(self, param_name: str, prefix: str = "") -> tuple[int, int]:
        """For layer decay, by mmpretrain's names: its depth, and the number of depths."""
        last, (part, *rest) = len(self.layers) + 1, param_name.removeprefix(prefix).split(".")
        if not param_name.startswith(prefix) or part not in ("layers", *EMBEDDINGS):
            return last, last + 1
        return 1 + int(rest[0]) if part == "layers" else 0, last + 1

    def join_runner(self, runner: Runner) -> None:
        """As the backbone of another model than `CMTMAE`."""
        self.note_inputs(statistics_of(unwrapped(runner.model).data_preprocessor, self.in_channels))
        runner.register_hook(EncoderInputsHook(self))
        runner.register_hook(StridesHook())

    def note_inputs(
        self, statistics: Statistics | None = None, reading: ImageOptions | None = None
    ) -> None:
        """How the model around it normalises, and how its images are read, for `spec`."""
        self._statistics, self._reading = statistics or self._statistics, reading or self._reading

    def spec(self, mean: Sequence[float] = (), std: Sequence[float] = ()) -> EncoderSpec:
        """By default with the inputs that were noted, or else those of the file that it loaded."""
        loaded = self.loaded_spec
        known = (loaded.mean, loaded.std) if loaded else default_statistics(self.in_channels)
        mean, std = (mean, std) if len(mean) else self._statistics or known
        options = {k: v for k, v in self.arguments.items() if k not in self._UNRECORDED}
        return EncoderSpec(
            *(self.embed_dims, len(self.layers), None, 0, self.patch_size, self.grid),
            mean=tuple(mean),
            std=tuple(std),
            reading=self._reading or (loaded.reading if loaded else ImageOptions()),
            channels=self.in_channels,
            student=None if is_ours(self) else {"type": registered_name(self), "options": options},
            trained_on=loaded.trained_on if loaded else "",
            origin=self.origin or (loaded.origin if loaded else ()),
        )

    def init_weights(self) -> None:
        """Only loads what a `Pretrained` `init_cfg` names."""
        if self.init_cfg and not self.is_init:
            source, prefix = pretrained_in(self.init_cfg)
            print_log(self.load_pretrained(read_encoder(source, prefix), source), "current")
        self.is_init = True

    def load_pretrained(self, weights: EncoderWeights, source: str | Path) -> str:
        """Takes every tensor, and returns a line for the log."""
        self.accept(weights.spec, source)
        return load_strictly(self, weights.state, source)

    def accept(self, spec: EncoderSpec, source: str | Path) -> None:
        """Notes the encoder that is being loaded, and checks what the shapes cannot show."""
        if (saved := spec.student) and saved != (own := self.spec().student or {}):
            warn(
                f"{source} was trained as {saved['type']} with {saved['options']}, and the config "
                f"has {type(self).__name__} with {own.get('options', {})}."
            )
        self.loaded_spec = spec

    def _load_from_state_dict(self, state: dict, prefix: str, metadata: dict, *args: Any) -> None:
        if "cmtmae" in metadata:
            self.loaded_spec = Record.of(metadata["cmtmae"], "The checkpoint").encoder
        super()._load_from_state_dict(state, prefix, metadata, *args)


def _describe_state(student: Student, state: dict, prefix: str, metadata: dict) -> None:
    """Every runner's checkpoint keeps a module's metadata, so any of them is an ENCODER."""
    metadata["cmtmae"] = new_record(student.spec())
