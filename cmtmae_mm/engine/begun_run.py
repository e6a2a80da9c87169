"""What a pre-training run keeps from when it began: its defaults, seed and list of images.

The defaults are read from the classes' signatures and recorded in each checkpoint. So a default
may change in a later release, and a begun run does not.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.registry import Registry
from mmpretrain import registry as registries

from cmtmae_mm.data.pipelines import type_name
from cmtmae_mm.data.sources.listing import LISTING_FILE, SIMPLE_LISTING
from cmtmae_mm.engine.run_settings import active_hooks, deciding_sections
from cmtmae_mm.engine.settings import Settings, dotted_children, flat_settings, may_change
from cmtmae_mm.engine.start import stage1_source
from cmtmae_mm.errors import UserError
from cmtmae_mm.models.parts import DEFAULT_TYPES, plain
from cmtmae_mm.models.readings import readings_for
from cmtmae_mm.weights.checkpoints import checkpoints_in, read_pretraining
from cmtmae_mm.weights.downloads import local_path

Defaults = dict[str, Settings]  # by the name of the class whose arguments they are

REGISTRIES_BY_SECTION: dict[str, tuple[Registry, ...]] = {
    "model": (registries.MODELS,),
    "optim_wrapper": (registries.OPTIM_WRAPPERS, registries.OPTIMIZERS),
    "param_scheduler": (registries.PARAM_SCHEDULERS,),
    "dataset": (registries.DATASETS, registries.TRANSFORMS),
    "sampler": (registries.DATA_SAMPLERS,),
    "default_hooks": (registries.HOOKS,),
    "custom_hooks": (registries.HOOKS,),
}
# Another object's text may differ from one process to the next, so no other default is recorded.
PLAIN_TYPES = (type(None), bool, int, float, str, list, tuple, dict)


@dataclass(frozen=True)
class BegunRun:
    """What a run needs of its earlier checkpoint before anything is built. A new run's is empty."""

    defaults: Defaults = field(default_factory=dict)  # stage 2 has stage 1's
    seed: int | None = None
    listing: str | None = None  # the saved list of images: the run's own, or stage 1's

    @classmethod
    def read(cls, config: Config) -> "BegunRun":
        read_once = cache(_read_saved)
        folder = os.path.abspath(config.get("work_dir", ""))
        stage1 = stage1_source(config, (config.get("model") or {}).get("stage1_from"))
        listing = _saved_listing([folder, stage1] if stage1 else [folder], read_once)
        if checkpoints_in(Path(folder)):
            resumed = read_once(folder)
        elif config.get("load_from") and config.get("resume"):
            resumed = read_once(config.load_from)
        elif stage1 and not config.get("load_from"):
            return cls(defaults=read_once(stage1).defaults, listing=listing)
        else:
            return cls(listing=listing)
        return cls(defaults=resumed.defaults, seed=resumed.seed, listing=listing)

    def keep_defaults(self, config: Config) -> Settings:
        """Writes the run's defaults into the config where today's differ, and returns those."""
        if not self.defaults:
            return {}
        today = default_settings(config, {})
        explicit = flat_settings(deciding_sections(config))
        kept = {
            key: value
            for key, value in default_settings(config, self.defaults).items()
            if value != today.get(key) and key not in explicit and not may_change(key)
        }
        for key, value in kept.items():
            config.merge_from_dict({_config_key(key, config): value})
        return kept

    def defaults_to_record(self, config: Config) -> Defaults:
        """Returns the defaults of each class in the config: the run's own, or else today's."""
        defaults = {}
        for _, part_class in _part_classes(config):
            for owner in _argument_owners(part_class):
                defaults[owner.__name__] = _signature_defaults(owner)
        for name, begun_with in self.defaults.items():
            defaults[name] = defaults.get(name, {}) | begun_with
        return defaults


class _Saved(NamedTuple):
    defaults: Defaults
    seed: int | None
    has_simple_crops: bool


def _read_saved(source: str) -> _Saved:
    try:
        checkpoint = read_pretraining(local_path(source))
    except (UserError, OSError):  # the runner names the cause when it comes to load the weights
        return _Saved(defaults={}, seed=None, has_simple_crops=False)
    return _Saved(
        defaults=checkpoint.record.defaults,
        seed=checkpoint.meta.get("seed"),
        has_simple_crops=checkpoint.record.has_simple_crops,
    )


def _saved_listing(folders: list[str], read: Callable[[str], _Saved]) -> str | None:
    """Returns the list of images of the first folder that holds a run."""
    for folder in folders:
        if checkpoints_in(Path(folder)):
            file = Path(folder, LISTING_FILE)
            if file.is_file():
                return str(file)
            return SIMPLE_LISTING if read(folder).has_simple_crops else None
    return None


def _config_key(setting: str, config: Config) -> str:
    """Returns the dotted key that a setting has in the config."""
    section, _, rest = setting.partition(".")
    if section == "custom_hooks":
        place, _, option = rest.partition(".")
        hook = active_hooks(config)["custom_hooks"][int(place)]
        return f"custom_hooks.{config.custom_hooks.index(hook)}.{option}"
    if section in ("dataset", "sampler", "drop_last"):
        return f"train_dataloader.{setting}"
    return setting


def default_settings(config: Config, begun_with: Defaults) -> Settings:
    """Returns what each key means where it is absent, in a run that began with these defaults."""
    settings: Settings = {f"model.{slot}.type": name for slot, name in DEFAULT_TYPES.items()}
    for key, part_class in _part_classes(config):
        for owner in reversed(_argument_owners(part_class)):
            then = begun_with.get(owner.__name__, {})
            for argument, today in _signature_defaults(owner).items():
                settings |= flat_settings(then.get(argument, today), f"{key}.{argument}")
    settings |= _derived_defaults(config.model, settings)
    settings["drop_last"] = config.train_dataloader.get("sampler") is None
    return settings


def _derived_defaults(model: Any, defaults: Settings) -> Settings:
    """Returns the defaults that follow from the student and the teacher, and from no signature."""
    suit_mini = model.get("suit_mini", defaults.get("model.suit_mini"))
    readings = readings_for(model.get("backbone") or {}, model.get("target_generator"), suit_mini)
    derived = {
        "target_generator": readings.teacher,
        "momentum_encoder": readings.momentum_encoder,
        "alpha": readings.alpha,
    }
    return flat_settings(derived, "model")


def _part_classes(config: Config) -> Iterator[tuple[str, type]]:
    """Yields the dotted key and the class of each registered part of the config."""
    deciding = deciding_sections(config)
    model = deciding["model"]
    for slot, name in DEFAULT_TYPES.items():
        model[slot] = {"type": name, **(model.get(slot) or {})}
    for section, section_registries in REGISTRIES_BY_SECTION.items():
        for key, name in _type_names(deciding[section], section):
            candidates = (registry.get(name) for registry in section_registries)
            part_class = next(filter(None, candidates), None)
            if isinstance(part_class, type):
                yield key, part_class


def _type_names(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Yields the dotted key and the `type` of each dict that has one, at any depth."""
    if type_name(value):
        yield key, type_name(value)
    for child_key, child in (dotted_children(value, key) or {}).items():
        yield from _type_names(child, child_key)


def _argument_owners(part_class: type) -> list[type]:
    """Returns the class, and the parents to which it passes its other arguments on."""
    owners = []
    for owner in part_class.__mro__:
        if owner is not object and "__init__" in vars(owner):
            owners.append(owner)
            kinds = {parameter.kind for parameter in _init_parameters(owner)}
            if inspect.Parameter.VAR_KEYWORD not in kinds:
                break
    return owners


def _signature_defaults(owner: type) -> Settings:
    return {
        parameter.name: plain(parameter.default)
        for parameter in _init_parameters(owner)
        if isinstance(parameter.default, PLAIN_TYPES)
    }


def _init_parameters(owner: type) -> list[inspect.Parameter]:
    return list(inspect.signature(vars(owner)["__init__"]).parameters.values())
