"""What the method asks of a frozen teacher."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from cmtmae_mm.models.parts import KeepsArguments
from cmtmae_mm.models.sources import Crops, TargetSource, TeacherOutput
from cmtmae_mm.weights.keys import State


class Teacher(KeepsArguments, TargetSource):
    """A frozen network that guides the mask and gives targets.

    A subclass takes the student's `grid` and its own options, and writes `forward`.

    Args:
        tower: Its network. That is frozen and kept out of the module tree, so it is never
            initialised, trained, broadcast or saved with the model.
        width: The width of its features.
        img_size: The height and width at which it sees best. Crops are at least this large.
        fingerprint: Checkpoints and cached outputs know it by this. By default it is a hash of
            its class, its arguments and the tower's weights.
    """

    tower: Any

    def __init__(
        self,
        name: str,
        tower: nn.Module,
        width: int,
        img_size: tuple[int, int],
        in_channels: int = 3,
        fingerprint: str | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self.width = width
        self.img_size = img_size[0], img_size[1]
        self.in_channels = in_channels
        vars(self)["tower"] = tower.requires_grad_(False).eval()  # not registered as a child
        options = sorted((key, value) for key, value in self.arguments.items() if key != "grid")
        facts = [type(self).__name__, *options]
        self.fingerprint = fingerprint or fingerprint_of(tower.state_dict(), facts)

    def forward(self, images: Tensor) -> TeacherOutput:
        """Returns attention and features on the student's grid, for any images in [0, 1]."""
        raise NotImplementedError

    def look_at(self, crops: Crops) -> TeacherOutput:
        return self(crops.pixels[:, : self.in_channels])

    @property
    def output_options(self) -> tuple:
        """The settings that change its outputs without changing its fingerprint."""
        return (self.img_size,)

    @property
    def blocks(self) -> Sequence[nn.Module]:
        """The modules that `compile_blocks` compiles."""
        return ()

    def hold_in_bf16(self) -> None:
        """May convert the tower in a bf16 run, to spare autocast that at each step."""

    def _apply(self, fn: Callable, recurse: bool = True) -> "Teacher":
        """Lets `.to()` reach the tower."""
        self.tower._apply(fn)
        return super()._apply(fn, recurse)


def fingerprint_of(state: State, facts: list) -> str:
    """Returns a hash of weights and other facts. Checkpoints hold it, so it must not change."""
    digest = hashlib.sha256(repr(facts).encode())
    for _, tensor in sorted(state.items()):
        digest.update(tensor.float().contiguous().numpy().data)
    return digest.hexdigest()[:16]
