"""Where the mask is chosen.

`Masker.mix` makes one map of the teacher's and the momentum encoder's attention,
`CollaborativeMasker.scores` scores the patches by it, and `Masker.forward` keeps the best visible.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from cmtmae_mm.errors import UserError, check_choice
from cmtmae_mm.models.schedules import HasSchedules, Schedule, Scheduled, ScheduledValue
from cmtmae_mm.models.sources import MOMENTUM, TEACHER
from cmtmae_mm.models.tokens import with_class_token
from cmtmae_mm.weights.positions import Grid

GUIDED = ("keep_sampled", "hide_sampled", "keep_top", "hide_top")
UNGUIDED = ("random", "block", "grid")
RECTANGLES_PER_MASK = 4  # of the `block` strategy
LEAST_WEIGHT = 1e-30  # stands in for zero in a logarithm or a divisor

# `visible` has the class token first, and `all` is `visible` followed by `hidden`.
Tokens = Literal["visible", "hidden", "all"]


class Mask(NamedTuple):
    """Patch indices, one row for each mask."""

    visible: Tensor  # (B, V)
    hidden: Tensor  # (B, M), those that the decoder predicts

    def rows(self, tokens: Tokens) -> Tensor:
        """Returns where these tokens are among a whole image's, (B, K)."""
        if tokens == "hidden":
            return self.hidden + 1
        if tokens == "visible":
            return with_class_token(self.visible)
        return with_class_token(torch.cat([self.visible, self.hidden], dim=1))

    def length(self, tokens: Tokens) -> int:
        """Returns how many of these tokens each mask has."""
        visible = 1 + self.visible.shape[1]
        hidden = self.hidden.shape[1]
        return {"visible": visible, "hidden": hidden, "all": visible + hidden}[tokens]

    def select(self, values: Tensor, tokens: Tokens) -> Tensor:
        """Picks these tokens from `values` (B, K, ...), which holds either just them or `all`."""
        count = self.length(tokens)
        if values.shape[1] == count:
            return values
        return values[:, :count] if tokens == "visible" else values[:, -count:]


class Masker(HasSchedules, nn.Module):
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
    ratio = ScheduledValue("masker.ratio")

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
        if masks_per_image < 1 or not 0 < predicted <= 1:
            raise UserError("masker.masks_per_image must be 1 or more, and predicted in (0, 1].")
        self.grid = grid
        self.patches = grid[0] * grid[1]
        self.ratio = ratio
        self.heads = heads
        self.rescale = rescale
        self.masks_per_image = masks_per_image
        self.predicted = predicted
        self.source = source

    def forward(self, images: Tensor, attention_map: Tensor | None) -> Mask:
        """Chooses the mask."""
        if self.is_guided and attention_map is None:
            raise UserError(f"This {type(self).__name__} needs an attention map.")
        if self.masks_per_image > 1:
            images = images.repeat_interleave(self.masks_per_image, 0)
            if attention_map is not None:
                attention_map = attention_map.repeat_interleave(self.masks_per_image, 0)

        scores = self.scores(images, attention_map)
        if scores.shape != (len(images), self.patches):
            raise UserError(
                f"{type(self).__name__}'s scores are {tuple(scores.shape)}; they must be "
                f"(images, {self.patches})."
            )
        ranking = scores.argsort(dim=1, descending=True)
        visible = ranking[:, : self.visible_count]
        hidden = ranking[:, self.visible_count :]
        if self.predicted_count < hidden.shape[1]:  # the decoder predicts a random part of them
            shuffle = torch.rand(hidden.shape, device=hidden.device).argsort(dim=1)
            hidden = hidden.gather(1, shuffle[:, : self.predicted_count])
        return Mask(visible, hidden)

    def scores(self, images: Tensor, attention_map: Any) -> Tensor:
        """Returns scores (B, N) from normalised images and, if `is_guided`, the mixed map (B, N).

        Draw from torch's global generator, which is seeded at each step.
        """
        raise NotImplementedError

    def mix(self, teacher: Tensor | None, momentum: Tensor | None, alpha: float) -> Tensor | None:
        """Returns A_c = alpha * A_s + (1 - alpha) * A_t. A source with no weight may be None."""
        maps = []
        if momentum is not None:
            maps.append(alpha * self.to_map(momentum))
        if teacher is not None:
            maps.append((1 - alpha) * self.to_map(teacher))
        return sum(maps[1:], start=maps[0]) if maps else None

    def to_map(self, attention: Tensor) -> Tensor:
        """Merges the heads' attention (B, H, N) into one map (B, N)."""
        merged = attention.mean(1) if self.heads == "mean" else attention.amax(1)
        if not self.rescale:
            return merged
        return merged / merged.sum(-1, keepdim=True).clamp_min(LEAST_WEIGHT)

    def guides(self, alpha: float) -> list[str]:
        """Returns the names of the sources whose maps have a weight in the mask at this alpha."""
        if not self.is_guided:
            return []
        weights = {self.source: 1 - alpha, MOMENTUM: alpha}
        return [name for name, weight in weights.items() if weight > 0]

    @property
    def visible_count(self) -> int:
        """How many patches the student sees."""
        return self._visible_at(self.ratio)

    @property
    def predicted_count(self) -> int:
        """How many patches the decoder predicts."""
        return max(1, round((self.patches - self.visible_count) * self.predicted))

    @contextmanager
    def predicting_all(self) -> Iterator[None]:
        """Lifts `predicted`, for a picture of every hidden patch."""
        predicted = self.predicted
        self.predicted = 1.0
        try:
            yield
        finally:
            self.predicted = predicted

    def set_schedule(self, name: str, schedule: Schedule) -> None:
        if name == "ratio":
            for ratio in schedule.values:
                self._check_ratio(ratio)
        super().set_schedule(name, schedule)

    def _check_ratio(self, ratio: float) -> None:
        visible = self._visible_at(ratio)
        if not 0 < visible < self.patches:
            raise UserError(
                f"masker.ratio {ratio} leaves {visible} of {self.patches} patches visible; "
                "some must be visible and some hidden. Change it or the image size."
            )

    def _visible_at(self, ratio: float) -> int:
        """Rounds down, as MAE does, but not for a float's error such as 19.999999999999996."""
        return int(round(self.patches * (1 - ratio), 6))


@MODELS.register_module()
class CollaborativeMasker(Masker):
    """The paper's masker, and MAE's. It takes `Masker`'s arguments too.

    Args:
        strategy: `keep_*` leaves the attended patches visible and `hide_*` hides them;
            `*_sampled` draws in proportion to the map and `*_top` takes its largest values.
            `random`, `block` and `grid` ignore attention.
    """

    def __init__(
        self, grid: Grid, ratio: Scheduled = 0.75, strategy: str = "keep_sampled", **options: Any
    ) -> None:
        super().__init__(grid, ratio, **options)
        check_choice("masker.strategy", strategy, GUIDED + UNGUIDED)
        self.strategy = strategy
        self.is_guided = strategy in GUIDED

    def scores(self, images: Tensor, attention_map: Any) -> Tensor:
        noise = torch.rand(len(images), self.patches, device=images.device)
        if self.is_guided:
            return self._guided_scores(attention_map, noise)
        if self.strategy == "grid":
            return self._grid_scores(noise)
        if self.strategy == "block":
            return self._block_scores(len(images), images.device)
        return noise

    def _guided_scores(self, attention_map: Tensor, noise: Tensor) -> Tensor:
        scores = attention_map
        if self.strategy.endswith("sampled"):
            # The top of log p plus Gumbel noise is a draw from p without replacement.
            gumbel = -torch.log(-torch.log(noise.clamp_min(LEAST_WEIGHT)))
            scores = attention_map.clamp_min(LEAST_WEIGHT).log() + gumbel
        return scores if self.strategy.startswith("keep") else -scores

    def _grid_scores(self, noise: Tensor) -> Tensor:
        """Ranks one corner of every 2 x 2 cell first, then the opposite one, and then the rest."""
        y, x = self._coordinates(noise.device)
        shift_y, shift_x = torch.randint(2, (2, len(noise), 1), device=noise.device)
        cell_y = (y + shift_y) % 2
        cell_x = (x + shift_x) % 2
        is_off_diagonal = cell_y != cell_x
        return noise - 2 * is_off_diagonal - cell_y

    def _block_scores(self, masks: int, device: torch.device) -> Tensor:
        """Scores by the distance to random centres, so that rectangles around them are hidden."""
        rows, columns = self.grid
        y, x = self._coordinates(device)
        centre_y, centre_x, shape = torch.rand(3, masks, RECTANGLES_PER_MASK, 1, device=device)
        stretch = (shape - 0.5).exp()
        distance_y = (y + 0.5 - centre_y * rows).abs() * stretch
        distance_x = (x + 0.5 - centre_x * columns).abs() / stretch
        return torch.maximum(distance_y, distance_x).amin(1)

    def _coordinates(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns the row and the column of each patch."""
        columns = self.grid[1]
        index = torch.arange(self.patches, device=device)
        return index // columns, index % columns
