"""A fine-tuned model with all that is needed to use it."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ImageOptions, TileOption
from cmtmae_mm.weights.checkpoints import Checkpoint, new_record, read_checkpoint
from cmtmae_mm.weights.config_text import parse_config
from cmtmae_mm.weights.encoder_file import ENCODER_FILE
from cmtmae_mm.weights.keys import State
from cmtmae_mm.weights.public import public_name
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.tensor_files import write_safetensors

MODEL_FILE = "model.safetensors"


class TaskModel(NamedTuple):
    """A classifier, segmenter or detector, as its file describes it."""

    classes: list[str]
    model: dict[str, Any]  # its config
    pipeline: list[dict[str, Any]]  # that of the test set
    state: State
    source: Path
    reading: ImageOptions  # of its training photos
    spec: EncoderSpec | None = None  # of its backbone, unless it is a config's checkpoint
    mask_values: dict[str, Any] | None = None  # what they meant in its training masks
    # The `median` and the `largest` height and width of its training photos.
    photo_sizes: dict[str, tuple[int, int]] | None = None
    trained_on: str | None = None  # its `TrainedPhotos`, packed

    @property
    def input_size(self) -> tuple[int, int] | None:
        """The height and width that `finetune` chose. A pyramid resizes them for its ViT."""
        if self.model["backbone"]["type"].endswith("CMTMAEPyramid"):
            for step in self.pipeline:
                resize = step.get("resize", step)
                if isinstance(resize.get("scale"), list | tuple):
                    width, height = resize["scale"]
                    return height, width
        return self.spec.image_size if self.spec else None


def reading_in(pipeline: list[dict[str, Any]], tile: TileOption = None) -> ImageOptions:
    """Returns the options with which a pipeline loads its photos. Tiles are cut before it runs."""
    load = next((step for step in pipeline if step["type"].endswith("LoadAsDisplayed")), {})
    return ImageOptions.of({**load, "tile": tile})


def write_model(path: Path, config: dict[str, Any], metainfo: dict, state: State) -> None:
    """Writes a model file.

    Args:
        state: The model's own `state_dict()`, in which the backbone has described itself.
    """
    pipeline = _test_pipeline(config)
    task = {
        "classes": metainfo.get("classes"),
        "palette": metainfo.get("palette"),
        "trained_on": metainfo.get("trained_on"),
        "model": _standalone_model(config),
        "pipeline": pipeline,
    }
    for key in ("tile", "mask_values", "photo_sizes"):
        if config.get(key):
            task[key] = config[key]
    encoder = replace(
        Checkpoint(path, state).record.encoder,
        reading=replace(reading_in(pipeline), fit="whole"),
        trained_on="",  # the task's own list includes the start's
    )
    write_safetensors(path, state, new_record(encoder, task=task))


def read_model(source: str | Path) -> TaskModel:
    """Reads a model file, a downstream config's checkpoint or a work folder."""
    model = find_model(source)
    if model is None:
        raise UserError(
            f"{source} is no fine-tuned model. Give the work folder of a finished "
            f"`cmtmae finetune`, or its {MODEL_FILE}."
        )
    return model


def find_model(source: str | Path) -> TaskModel | None:
    """Reads as `read_model` does, but returns None for an encoder or anything else."""
    path = Path(source).expanduser()
    if public_name(source) or not path.exists() or (path / ENCODER_FILE).exists():
        return None
    if (path / MODEL_FILE).exists():
        path = path / MODEL_FILE
    elif path.is_dir() and not any(path.glob("*.pth")):
        return None
    checkpoint = read_checkpoint(path)
    if checkpoint.stored_record and checkpoint.record.task:
        return _from_model_file(checkpoint)
    return _from_config_checkpoint(checkpoint)


def _from_model_file(checkpoint: Checkpoint) -> TaskModel:
    task = _with_tuples(checkpoint.record.task)
    return TaskModel(
        classes=list(task["classes"]),
        model=task["model"],
        pipeline=task["pipeline"],
        state=checkpoint.state,
        source=checkpoint.path,
        reading=reading_in(task["pipeline"], task.get("tile")),
        spec=checkpoint.record.encoder,
        mask_values=task.get("mask_values"),
        photo_sizes=task.get("photo_sizes"),
        trained_on=task.get("trained_on"),
    )


def _with_tuples(value: Any) -> Any:
    """Turns JSON's lists of numbers into the tuples that OpenMMLab takes as sizes."""
    if isinstance(value, dict):
        # A neck's widths must stay a list.
        return {
            key: item if key == "in_channels" else _with_tuples(item) for key, item in value.items()
        }
    if not isinstance(value, list):
        return value
    if all(isinstance(item, int | float) for item in value):
        return tuple(value)
    return [_with_tuples(item) for item in value]


def _from_config_checkpoint(checkpoint: Checkpoint) -> TaskModel | None:
    config = parse_config(checkpoint.meta.get("cfg"))
    test_set = (config.get("test_dataloader") or {}).get("dataset", {})
    has_backbone = "backbone" in config.get("model", {})
    has_head = any(name.partition(".")[0].endswith("head") for name in checkpoint.state)
    if not (has_backbone and has_head and "pipeline" in test_set):
        return None
    metainfo = checkpoint.meta.get("dataset_meta", {})
    return TaskModel(
        classes=list(metainfo.get("classes", ())),
        model=_standalone_model(config),
        pipeline=_test_pipeline(config),
        state=checkpoint.state,
        source=checkpoint.path,
        reading=reading_in(_test_pipeline(config), config.get("tile")),
        photo_sizes=config.get("photo_sizes"),
        trained_on=metainfo.get("trained_on"),
    )


def _standalone_model(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the model's config with its preprocessor, and without the path of its start."""
    backbone = {**config["model"]["backbone"], "init_cfg": None}
    if "encoder" in backbone:  # `CMTMAEPyramid`'s, which has recorded its architecture
        backbone["encoder"] = None
    model = {**config["model"], "backbone": backbone}
    model.setdefault("data_preprocessor", config.get("data_preprocessor"))
    return model


def _test_pipeline(config: dict[str, Any]) -> list[dict[str, Any]]:
    return config["test_dataloader"]["dataset"]["pipeline"]
