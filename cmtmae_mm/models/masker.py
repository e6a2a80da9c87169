"""Masking: from attention maps to visible and hidden patches."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.models.schedules import Schedule, Scheduled
from cmtmae_mm.models.sources import TEACHER
from cmtmae_mm.models.tokens import with_class_token
from cmtmae_mm.weights.positions import Grid

GUIDED = ("keep_sampled", "hide_sampled", "keep_top", "hide_top")
UNGUIDED = ("random", "block", "grid")
BLOCKS_PER_MASK = 4

# `visible` has the class token first, and `all` is `visible` followed by `hidden`.
Tokens = Literal["visible", "hidden", "all"]


class Mask(NamedTuple):
    """Patch indices, one row for each mask."""

    visible: Tensor  # (B, V)
    hidden: Tensor  # (B, M), those that the decoder predicts

    def rows(self, tokens: Tokens) -> Tensor:
        """Where these tokens are among a whole image's, (B, K)."""
        if tokens == "hidden":
            return self.hidden + 1
        patches = self.visible if tokens == "visible" else torch.cat([self.visible, self.hidden], 1)
        return with_class_token(patches)

    def length(self, tokens: Tokens) -> int:
        visible, hidden = 1 + self.visible.shape[1], self.hidden.shape[1]
        return {"visible": visible, "hidden": hidden, "all": visible + hidden}[tokens]

    def select(self, values: Tensor, tokens: Tokens) -> Tensor:
        """Those for `tokens`, from `values` (B, K, ...) that are for the same tokens or for all."""
        count = self.length(tokens)
        if values.shape[1] == count:
            return values
        return values[:, :count] if tokens == "visible" else values[:, -count:]


class Masker(nn.Module):
    """Keeps the patches with the highest `scores` visible. A subclass gives the scores.

    Args:
        ratio: The share of patches hidden. It may be a schedule.
        heads: Merge the attention heads by their `mean` or `max`.
        rescale: Make each map sum to 1 over the patches before the two are mixed.
        masks_per_image: Masks that share one pass of the teachers.
        predicted: The share of hidden patches that enter the decoder.
        source: The teacher whose map is mixed with the momentum encoder's.
    """

    is_guided = True  # False if `scores` reads no attention, which may spare the teacher
    progress = 0.0  # the share of the stage that is done

    def __init__(
        self,
        grid: Grid,
        ratio: Scheduled = 0.75,
        heads: str = "mean",
        rescale: bool = True,
        masks_per_image: int = 1,
        predicted: float = 1.0,
        source: str = TEACHER,
    ) -> None:
        super().__init__()
        check_choice("masker.heads", heads, ("mean", "max"))
        self.grid, self.patches = grid, grid[0] * grid[1]
        if masks_per_image < 1 or not 0 < predicted <= 1:
            raise UserError("masker.masks_per_image must be 1 or more, and predicted in (0, 1].")
        self.heads, self.rescale, self.masks_per_image = heads, rescale, masks_per_image
        self.predicted, self.source = predicted, source
        self.ratio = ratio

    @property
    def ratio(self) -> Any:
        """Its value at this step. A hook may set a number or a schedule."""
        return self.ratio_schedule.at(self.progress)

    @ratio.setter
    def ratio(self, given: Scheduled) -> None:
        schedule = Schedule("masker.ratio", given)
        for ratio in schedule.values:
            visible = self._visible_at(ratio)
            if not 0 < visible < self.patches:
                raise UserError(
                    f"masker.ratio {ratio} leaves {visible} of {self.patches} patches visible; "
                    "some must be visible and some hidden. Change it or the image size."
                )
        self.ratio_schedule = schedule

    @property
    def visible(self) -> int:
        """How many patches the student sees."""
        return self._visible_at(self.ratio)

    @property
    def hidden(self) -> int:
        """How many patches the decoder predicts."""
        return max(1, round((self.patches - self.visible) * self.predicted))

    def _visible_at(self, ratio: float) -> int:
        return int(round(self.patches * (1 - ratio), 6))

    def scores(self, images: Tensor, attention_map: Any) -> Tensor:
        """(B, N), from normalised images and, if `is_guided`, the mixed map (B, N).

        Draw from torch's global generator, which is seeded at each step.
        """
        raise NotImplementedError

    @contextmanager
    def predicting_all(self) -> Iterator[None]:
        """Lifts `predicted`, for a picture of every hidden patch."""
        usual, self.predicted = self.predicted, 1.0
        try:
            yield
        finally:
            self.predicted = usual

    def to_map(self, attention: Tensor) -> Tensor:
        """Per-head attention (B, H, N) as one map (B, N)."""
        merged = attention.mean(1) if self.heads == "mean" else attention.amax(1)
        return merged / merged.sum(-1, keepdim=True).clamp_min(1e-30) if self.rescale else merged

    def mix(self, teacher: Tensor | None, student: Tensor | None, alpha: float) -> Tensor | None:
        """A_c = alpha * A_s + (1 - alpha) * A_t. A source with no weight may be None."""
        sources = ((student, alpha), (teacher, 1 - alpha))
        maps = [weight * self.to_map(source) for source, weight in sources if source is not None]
        return sum(maps[1:], maps[0]) if maps else None

    def forward(self, images: Tensor, attention_map: Tensor | None) -> Mask:
        if self.is_guided and attention_map is None:
            raise UserError(f"This {type(self).__name__} needs an attention map.")
        if (count := self.masks_per_image) > 1:
            images = images.repeat_interleave(count, 0)
            if attention_map is not None:
                attention_map = attention_map.repeat_interleave(count, 0)
        if (scores := self.scores(images, attention_map)).shape != (len(images), self.patches):
            raise UserError(
                f"{type(self).__name__}'s scores are {tuple(scores.shape)}; they must be "
                f"(images, {self.patches})."
            )
        order = scores.argsort(dim=1, descending=True)
        visible, hidden = order[:, : self.visible], order[:, self.visible :]
        if self.hidden < hidden.shape[1]:
            shuffle = torch.rand(hidden.shape, device=hidden.device).argsort(dim=1)
            hidden = hidden.gather(1, shuffle[:, : self.hidden])
        return Mask(visible, hidden)


@MODELS.register_module()
class CollaborativeMasker(Masker):
    """The paper's masker, and MAE's. It takes `Masker`'s arguments too.

    Args:
        strategy: `keep_*` leaves the attended patches visible and `hide_*` hides them;
            `*_sampled` draws in proportion to the map and `*_top` takes its largest values.
            `random`, `block` and `grid` ignore attention.
    """

    def __init__(
        self,
        grid: Grid,
        ratio: Scheduled = 0.75,
        strategy: str = "keep_sampled",
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(grid, ratio, *args, **options)
        check_choice("masker.strategy", strategy, GUIDED + UNGUIDED)
        self.strategy, self.is_guided = strategy, strategy in GUIDED

    def scores(self, images: Tensor, attention_map: Any) -> Tensor:
        noise = torch.rand(len(images), self.patches, device=images.device)
        return self._guided(attention_map, noise) if self.is_guided else self._unguided(noise)

    def _guided(self, attention_map: Tensor, noise: Tensor) -> Tensor:
        scores = attention_map
        if self.strategy.endswith("sampled"):  # Gumbel top-k draws without replacement
            scores = scores.clamp_min(1e-30).log() - (-noise.clamp_min(1e-30).log()).log()
        return scores if self.strategy.startswith("keep") else -scores

    def _unguided(self, noise: Tensor) -> Tensor:
        if self.strategy == "random":
            return noise
        rows, columns = self.grid
        index = torch.arange(self.patches, device=noise.device)
        y, x = index // columns, index % columns
        if self.strategy == "grid":  # one patch of each 2 x 2 cell, then the opposite one, ...
            shift = torch.randint(2, (2, len(noise), 1), device=noise.device)
            y, x = (y + shift[0]) % 2, (x + shift[1]) % 2
            return noise - 2 * (y != x) - y
        # Rectangles grow around random centres until they cover the hidden share.
        draw = torch.rand(3, len(noise), BLOCKS_PER_MASK, 1, device=noise.device)
        stretch = (draw[2] - 0.5).exp()
        height = (y + 0.5 - draw[0] * rows).abs() * stretch
        width = (x + 0.5 - draw[1] * columns).abs() / stretch
        return torch.maximum(height, width).amin(1)
