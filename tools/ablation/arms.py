"""The arms of the study, as changes to what `cmtmae pretrain` would run."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

NO_CHANGE: Mapping[str, Any] = MappingProxyType({})
# Changes to a config's model.
PIXELS = {"head.target": "pixels"}
RANDOM = {"masker.strategy": "random"}
VISIBLE_LOSS = {"head.visible_weight": 1.0, "masker.predicted": 1 / 3}  # the fast recipe's loss
ALL_TOKENS = {"neck.type": "PromptingDecoder", "head.tokens": "all"}
UNCENTRED = {"centre_teacher": False}
MAE_TEACHER = {  # a few of its channels hold most of the variance
    "target_generator": {"_delete_": True, "type": "ViTTeacher", "name": "facebook/vit-mae-base"}
}
SECOND_TEACHER = {
    "teachers.dinov2": {"type": "ViTTeacher", "name": "facebook/dinov2-small"},
    "head.terms": [{"type": "FeatureTerm", "source": "dinov2"}],
}
# A change to the whole config of stage 2.
PLAIN_MOMENTUM = {"model.alpha": 0.3, "model.momentum_encoder.norm": "plain"}


class Training(NamedTuple):
    """All that decides an arm's stage 1. `length`, `batch` and `lr` multiply the study's own."""

    recipe: str = "paper"  # or `adapt`, `from-mae`, or `teacher` to score the teacher itself
    model: Mapping[str, Any] = NO_CHANGE  # changes to the configs' model
    stages: int = 2  # a single stage is as long as two; none leaves the encoder untrained
    length: float = 1
    batch: float = 1
    lr: float = 1
    crops: int | None = None  # for each image, in place of the study's
    config: Mapping[str, Any] = NO_CHANGE  # changes to their other sections
    is_literal: bool = False  # without the defaults for `mini` under CLIP
    start: str | None = None  # the arm whose encoder the student starts as
    teacher: str | None = None  # the arm whose encoder teaches


class Arm(NamedTuple):
    """One row of the study's table."""

    training: Training = Training()
    alpha: float | None = None  # in place of the recipe's
    one_seed: bool = False
    is_main: bool = False  # it gets the dense and the fine-tuned score too
    stage2: Mapping[str, Any] = NO_CHANGE  # changes to that stage's config
    paper_linear: float | None = None  # the paper's ImageNet top-1 with ViT-B
    paper_davis: float | None = None


def _main(training: Training, linear: float | None = None, davis: float | None = None) -> Arm:
    return Arm(training, is_main=True, paper_linear=linear, paper_davis=davis)


def _visible_loss(model: Mapping[str, Any] = NO_CHANGE, **training: Any) -> Arm:
    """Returns a variant of the arm `visible-loss`, which gets one seed."""
    return Arm(Training(model={**VISIBLE_LOSS, **model}, **training), one_seed=True)


def _reading(model: Mapping[str, Any] = NO_CHANGE, **training: Any) -> Training:
    """Returns a change to the literal reading, whose targets are the teacher's last features."""
    return Training(model=model, is_literal=True, **training)


def _from_blocks(*blocks: int) -> Training:
    return _reading({"target_generator.features": "block", "target_generator.from_blocks": blocks})


def _momentum(change: Mapping[str, Any]) -> Arm:
    """Returns a change to the arm `constant-alpha`."""
    return Arm(stage2={**PLAIN_MOMENTUM, **change})


def _with_control(name: str, training: Training) -> dict[str, Arm]:
    """Returns an arm, and the same without the momentum encoder."""
    return {name: Arm(training), f"{name}-alpha-0": Arm(training, alpha=0.0)}


# The paper's ablations, and some of ours.
ABLATIONS = {
    "untrained": _main(Training(stages=0)),
    "pixel-mae": _main(Training(model=PIXELS | RANDOM, stages=1), linear=68.0, davis=51.0),
    "masking-only": _main(Training(model=PIXELS), linear=73.5, davis=53.8),
    "targets-only": _main(Training(model=RANDOM), linear=74.2, davis=54.6),
    "both": _main(Training(), linear=79.8, davis=57.6),
    "alpha-0": Arm(alpha=0.0, is_main=True, paper_linear=77.1),
    "constant-alpha": Arm(stage2=PLAIN_MOMENTUM),
    "alpha-0.1": Arm(alpha=0.1, one_seed=True),
    "alpha-0.5": Arm(alpha=0.5, one_seed=True),
    "alpha-0.7": Arm(alpha=0.7, one_seed=True),
    "alpha-1": Arm(alpha=1.0, paper_linear=77.6),
    "hide-attended": Arm(Training(model={"masker.strategy": "hide_sampled"})),
    "all-tokens": _main(Training(model=ALL_TOKENS)),
    "visible-loss": _main(Training(model=VISIBLE_LOSS)),
    "visible-loss-half": _visible_loss(length=1 / 2),
    "visible-loss-quarter": _visible_loss(length=1 / 4),
}
# These choose settings, on a half of the training set.
TUNING = {
    **{name: ABLATIONS[name] for name in ("untrained", "both", "visible-loss")},
    "visible-loss-1-view": _visible_loss(crops=1),
    "visible-loss-2-views": _visible_loss(crops=2),
    "visible-loss-12-views": _visible_loss(crops=12),
    "visible-loss-half-rate": _visible_loss(lr=1 / 2),
    "visible-loss-double-rate": _visible_loss(lr=2),
    "visible-loss-half-batch": _visible_loss(batch=1 / 2),
    "visible-loss-one-stage": _visible_loss(stages=1),
    "visible-loss-all-predicted": _visible_loss(model={"masker.predicted": 1.0}),
    # The same steps and learning rate, and as many masked crops in each.
    "visible-loss-4-masks": _visible_loss(
        model={"masker.masks_per_image": 4}, length=1 / 4, batch=1 / 4, lr=4
    ),
}
# These start from the study's --init. One step at a learning rate of zero only centres it.
ADAPTING = {
    "download": Arm(Training("adapt", stages=0), one_seed=True),
    "download-centred": Arm(
        Training("adapt", stages=1, lr=0, config={"train_cfg.max_epochs": 1e-4}), one_seed=True
    ),
    "adapt": Arm(Training("adapt")),
    "adapt-uncentred": Arm(Training("adapt", model=UNCENTRED)),
    "adapt-alpha-0": Arm(Training("adapt"), alpha=0.0),
    "adapt-random-mask": Arm(Training("adapt", model=RANDOM)),
}
# These run configs/cmtmae_vit-b_from-mae_stage{1,2}.py.
FROM_MAE = {
    "from-mae": _main(Training("from-mae")),
    "from-mae-alpha-0": Arm(Training("from-mae"), alpha=0.0, is_main=True),
    "from-mae-random-mask": _main(Training("from-mae", model=RANDOM)),
    "from-mae-pixels": _main(Training("from-mae", model=PIXELS | RANDOM, stages=1)),
    "mae-download": Arm(Training("from-mae", stages=0), one_seed=True, is_main=True),
    "teacher": Arm(Training("teacher", stages=0), one_seed=True, is_main=True),
}
# Other readings of what the paper leaves open, after the arms that they are compared with.
READINGS = {
    "pixel-mae": ABLATIONS["pixel-mae"],
    "last-block": _main(_reading()),
    "last-block-alpha-0": Arm(_reading(), alpha=0.0, is_main=True),
    "last-block-random-mask": _main(_reading(RANDOM)),
    # The teacher's targets.
    **{name: ABLATIONS[name] for name in ("both", "constant-alpha", "alpha-0")},
    "late-blocks": Arm(_from_blocks(8, 9)),
    "early-blocks": Arm(_from_blocks(4, 5, 6)),
    "before-projection": Arm(_reading({"target_generator.features": "norm"})),
    "larger-teacher": Arm(_reading({"target_generator.scale": 1.75})),
    "with-dinov2": Arm(_reading(SECOND_TEACHER)),
    "uncentred": Arm(_reading(UNCENTRED)),
    "scaled": Arm(_reading({"scale_teacher": True})),
    "mae-teacher": Arm(_reading(MAE_TEACHER | {"scale_teacher": False})),
    "mae-teacher-scaled": Arm(_reading(MAE_TEACHER)),
    # The mask and the decoder.
    "half-hidden": Arm(_reading({"masker.ratio": 0.5})),
    "quarter-hidden": Arm(_reading({"masker.ratio": 0.25})),
    "block-mask": Arm(_reading({"masker.strategy": "block"})),
    "no-outliers": Arm(_reading({"masker.type": "MaskerWithoutOutliers"})),
    "one-decoder-block": Arm(_reading({"neck.decoder_depth": 1})),
    # The momentum encoder.
    "rising-alpha": _momentum({"model.alpha": [(0, 0.0), (1, 0.3)]}),
    "instance-norm": _momentum({"model.momentum_encoder.norm": "instance"}),
    "head-first": _momentum({"custom_hooks": [{"type": "FitHeadFirstHook"}]}),
    "quick-momentum": _momentum({"model.momentum_encoder.momentum": 0.8}),
    "first-blocks": _momentum({"model.momentum_encoder.from_blocks": [0, 1]}),
    "map-only": _momentum({"model.target_alpha": 0.0}),
    **_with_control("long", _reading(length=4)),
    **_with_control("fresh-crops", _reading(crops=8)),
    **_with_control("strong-start", _reading(start="long")),
    **_with_control("weak-teacher", _reading(start="long", teacher="pixel-mae")),
}
# These run only when --arms names them.
ON_REQUEST = {
    "sharp-map": Arm(_reading({"masker.type": "TemperedMasker", "masker.temperature": 0.5})),
    "flat-map": Arm(_reading({"masker.type": "TemperedMasker", "masker.temperature": 2.0})),
    "slow-momentum": _momentum({"model.momentum_encoder.momentum": 0.999}),
    "middle-block": _momentum({"model.momentum_encoder.from_blocks": [1]}),
}
ARMS = ABLATIONS | TUNING | ADAPTING | FROM_MAE | READINGS | ON_REQUEST


def stage1_owner(name: str) -> str:
    """Returns the arm in whose folder this one's stage 1 is: the first with the same training."""
    training = ARMS[name].training
    return next(owner for owner, arm in ARMS.items() if arm.training == training)
