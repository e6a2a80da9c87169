"""The settings that decide a run's result, which a resumed run must share."""

import inspect
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mmengine.config import Config
from mmengine.registry import Registry
from mmpretrain import registry as registries

from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.errors import UserError
from cmtmae_mm.models.parts import DEFAULT_TYPES, is_ours, plain
from cmtmae_mm.models.readings import readings_for

if TYPE_CHECKING:
    from cmtmae_mm.engine.pretrain_runner import PretrainRunner

Settings = dict[str, Any]
Defaults = dict[str, Settings]  # by the name of the class whose arguments they are

# These change only speed or memory, or say where things are found.
_FREE = {
    *("with_cp", "compile_blocks", "accumulative_counts", "data_root", "fused", "init_cfg"),
    *("stage1_from", "defer_check", "listing", "copies_gib"),
}
# The teacher's fingerprint covers these.
_TEACHER_SOURCE = ("type", "name", "model_name", "pretrained", "quick_gelu", "mean", "std")
_REGISTRIES: dict[str, tuple[Registry, ...]] = {
    "model": (registries.MODELS,),
    "optim_wrapper": (registries.OPTIM_WRAPPERS, registries.OPTIMIZERS),
    "param_scheduler": (registries.PARAM_SCHEDULERS,),
    "dataset": (registries.DATASETS, registries.TRANSFORMS),
    "sampler": (registries.DATA_SAMPLERS,),
    "default_hooks": (registries.HOOKS,),
    "custom_hooks": (registries.HOOKS,),
}
# These hooks only watch or save a run, or are in every run. Any other may change its weights.
_PASSIVE_HOOKS = {
    *("LoggerHook", "IterTimerHook", "RuntimeInfoHook", "ProgressHook", "MonitorHook"),
    *(
        "CheckpointHook",
        "StepCheckpointHook",
        "ProfilerHook",
        "EmptyCacheHook",
        "VisualizationHook",
    ),
    *("TeacherStoreHook", "DamagedImagesHook", "MomentumHook", "ParamSchedulerHook"),
    *("DistSamplerSeedHook", "SetupHook"),
}
PHRASES = {
    "teacher_fingerprint": "the teacher's fingerprint",
    "teacher_class": "your teacher's class",
    "image_list": "the list of images",
    "images_per_step": "the images per step",
    "times_seen": "the store's times_seen",
    "window_steps": "the steps in the store's window",
    "mirror": "the store's mirror",
    "shift": "the store's shift",
    "seed": "the seed",
    "images_per_iteration": "the images per iteration",
    "accumulation": "the accumulation",
    "labels": "the list of labels",
    "photo_contents": "the digest of the photos",
    "teacher_weights": "the digest of the teacher's weights",
    "unlabelled_photos": "the list of unlabelled photos",
    "encoder_weights": "the digest of the encoder's weights",
}


def run_settings(runner: "PretrainRunner") -> Settings:
    loop, teacher = runner.train_loop, runner.bare_model.target_generator
    further = {
        name: each for name, each in runner.bare_model.teachers.items() if each is not teacher
    }
    settings = {
        "teacher_fingerprint": teacher and teacher.fingerprint,
        "teacher_class": type(teacher).__name__ if teacher and not is_ours(teacher) else None,
        **{
            f"the fingerprint of the teacher {name}": each.fingerprint
            for name, each in further.items()
        },
        "image_list": loop.dataloader.fingerprint(),
        "images_per_step": loop.sampler.step_size,
        "max_epochs": loop.sampler.epochs,
        "times_seen": loop.store and loop.store.windows.times_seen,
        "window_steps": loop.store and loop.store.windows.length,
        "mirror": (loop.store and loop.store.mirror) or None,
        "shift": (loop.store and loop.store.shift) or None,
        "seed": runner.cfg.get("randomness", {}).get("seed"),
        **_flatten(_sections(runner.cfg)),
    }
    return {key: value for key, value in _flatten(settings).items() if not _is_free(key)}


def class_defaults(config: Config) -> Defaults:
    """Today's, for each class that the config uses. A run records them."""
    owners = (owner for _, kind in _classes(config) for owner in _initialisers(kind))
    return {owner.__name__: _defaults_of(owner) for owner in owners}


def default_settings(config: Config, begun_with: Defaults) -> Settings:
    """What each key means where it is absent, in a run that began with these defaults."""
    settings: Settings = {f"model.{slot}.type": kind for slot, kind in DEFAULT_TYPES.items()}
    for name, kind in _classes(config):
        for owner in reversed(_initialisers(kind)):
            today, then = _defaults_of(owner), begun_with.get(owner.__name__, {})
            settings |= _flatten({key: then.get(key, today[key]) for key in today}, name)
    settings |= _readings(config.model, settings)
    return settings | {"drop_last": config.train_dataloader.get("sampler") is None}


def _readings(model: Any, defaults: Settings) -> Settings:
    """The defaults that follow from the student and the teacher, and from no signature."""
    suit_mini = model.get("suit_mini", defaults.get("model.suit_mini"))
    readings = readings_for(model.get("backbone") or {}, model.get("target_generator"), suit_mini)
    parts = {"target_generator": readings.teacher, "momentum_encoder": readings.momentum_encoder}
    return _flatten({**parts, "alpha": readings.alpha}, "model")


def keep_defaults(config: Config, begun_with: Defaults) -> Settings:
    """Writes a begun run's defaults into the config where today's differ, and returns those."""
    today, then = default_settings(config, {}), default_settings(config, begun_with)
    given = _flatten(_sections(config))
    changed = (key for key in then if then[key] != today.get(key))
    kept = {key: then[key] for key in changed if key not in given and not _is_free(key)}
    for key, value in kept.items():
        config.merge_from_dict({_place_of(key, config): value})
    return kept


def _place_of(key: str, config: Config) -> str:
    """Where a setting is in the config."""
    section, _, rest = key.partition(".")
    if section == "custom_hooks":
        number, _, option = rest.partition(".")
        hook = _active_hooks(config)[section][int(number)]
        return f"{section}.{config.custom_hooks.index(hook)}.{option}"
    return f"train_dataloader.{key}" if section in ("dataset", "sampler", "drop_last") else key


def hook_settings(config: Any) -> Settings:
    """Of the hooks that may change the weights."""
    return _flatten(_active_hooks(config))


def _active_hooks(config: Any) -> dict[str, dict]:
    """A custom hook is known by its place among those."""

    def active(hook: Any) -> bool:
        return isinstance(hook, dict) and type_name(hook) not in ("", *_PASSIVE_HOOKS)

    default = config.get("default_hooks") or {}
    custom = filter(active, config.get("custom_hooks") or ())
    return {
        "default_hooks": {name: hook for name, hook in default.items() if active(hook)},
        "custom_hooks": dict(enumerate(custom)),
    }


def check_unchanged(
    before: Settings, now: Settings, run: object, hint: str = "", defaults: Settings | None = None
) -> None:
    defaults, before = defaults or {}, _flatten(before)
    old, new = defaults | before, defaults | _flatten(now)
    changes = [
        f"{PHRASES.get(key, key)} was {old.get(key)} and is now {new.get(key)}"
        for key in {**before, **new}
        if old.get(key) != new.get(key) and not _is_free(key)
    ]
    if changes:
        raise UserError(
            f"Cannot resume {run}: {'; '.join(changes[:4])}.\n"
            f"Restore that, or start a new run in another --work-dir.{hint}"
        )


def split_batch(images_per_step: int, devices: int, largest: int) -> dict[str, int]:
    """The options that make up this batch from parts of at most `largest` images, if any do."""
    rows, rest = divmod(images_per_step, devices)
    if rest:
        return {}
    size = next(size for size in range(min(largest, rows), 0, -1) if rows % size == 0)
    smaller = {"train_dataloader.batch_size": size} if size != largest else {}
    return smaller | {"optim_wrapper.accumulative_counts": rows // size}


def cure(options: dict[str, int]) -> str:
    """A hint for `check_unchanged`, where the batch is split in another way."""
    pairs = " ".join(f"{key}={value}" for key, value in options.items())
    return pairs and f" To keep the batch on these devices, add --cfg-options {pairs}"


def _sections(given: Config) -> dict[str, Any]:
    config = given.to_dict()
    loader = config["train_dataloader"]
    names = ("model", "optim_wrapper", "param_scheduler", "auto_scale_lr")
    sections = {name: config.get(name) for name in names} | _active_hooks(config)
    sections |= {"dataset": loader["dataset"], "sampler": loader.get("sampler")}
    return plain(sections | ({"drop_last": loader["drop_last"]} if "drop_last" in loader else {}))


def _is_free(key: str) -> bool:
    source = re.sub(r"^model\.(target_generator|teachers\.\w+)\.", "", key)
    return bool(_FREE & set(key.split("."))) or (source != key and source in _TEACHER_SOURCE)


def _children(value: Any, name: str) -> dict[str, Any] | None:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return None
    return {f"{name}.{key}" if name else key: item for key, item in value.items()}


def _flatten(value: Any, name: str = "") -> Settings:
    if (children := _children(value, name)) is None:
        return {name: plain(value)}
    return {k: v for key, item in children.items() for k, v in _flatten(item, key).items()}


def _typed(value: Any, name: str) -> Iterator[tuple[str, dict]]:
    if type_name(value):
        yield name, value
    for key, item in (_children(value, name) or {}).items():
        yield from _typed(item, key)


def _classes(config: Config) -> Iterator[tuple[str, Any]]:
    """The key of each part of the config, with its class."""
    sections = _sections(config)
    model = sections["model"]
    for slot, kind in DEFAULT_TYPES.items():
        model[slot] = {"type": kind, **(model.get(slot) or {})}
    for root, sources in _REGISTRIES.items():
        for name, section in _typed(sections[root], root):
            found = (source.get(type_name(section)) for source in sources)
            yield name, next(filter(None, found), None)


def _initialisers(kind: Any) -> list[Any]:
    """The class, and the parents to which it passes its other arguments on."""
    owners = []
    for owner in getattr(kind, "__mro__", ())[:-1]:
        if "__init__" in vars(owner):
            owners.append(owner)
            parameters = inspect.signature(owner.__init__).parameters.values()
            if all(each.kind is not each.VAR_KEYWORD for each in parameters):
                break
    return owners


def _defaults_of(owner: Any) -> Settings:
    """Those that are plain data. Another object's text may differ from one process to the next."""
    parameters = inspect.signature(owner.__init__).parameters.values()
    data = (type(None), bool, int, float, str, list, tuple, dict)
    return {each.name: plain(each.default) for each in parameters if isinstance(each.default, data)}
