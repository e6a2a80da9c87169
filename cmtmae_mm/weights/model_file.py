"""A fine-tuned model with all that is needed to use it."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from cmtmae_mm.errors import UserError
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.weights.checkpoints import Checkpoint, new_record, read_checkpoint
from cmtmae_mm.weights.config_text import parse_config
from cmtmae_mm.weights.keys import State
from cmtmae_mm.weights.public import public_name
from cmtmae_mm.weights.spec import EncoderSpec
from cmtmae_mm.weights.tensor_files import write_safetensors

MODEL_FILE = "model.safetensors"
RECORDED = ("tile", "mask_values", "photo_sizes")  # optional entries, which come from the config


class TaskModel(NamedTuple):
    classes: list[str]
    model: dict[str, Any]  # its config
    pipeline: list[dict[str, Any]]  # that of the test set
    state: State
    source: Path
    spec: EncoderSpec | None = None  # of its backbone, unless it is a config's checkpoint
    tile: tuple[int, int] | None = None  # the height and width in a photo that one input shows
    mask_values: dict[str, Any] | None = None  # what they meant in its training masks
    # The `median` and the `largest` height and width of its training photos.
    photo_sizes: dict[str, tuple[int, int]] | None = None
    trained_on: str | None = None  # its `TrainedPhotos`, packed

    @property
    def reading(self) -> ImageOptions:
        return reading_in(self.pipeline)

    @property
    def input_size(self) -> tuple[int, int] | None:
        """The height and width that `finetune` chose. A pyramid resizes them for its ViT."""
        if self.model["backbone"]["type"].endswith("CMTMAEPyramid"):
            for step in self.pipeline:
                scale = step.get("resize", step).get("scale")
                if isinstance(scale, list | tuple):
                    return scale[1], scale[0]
        return self.spec.image_size if self.spec else None


def reading_in(pipeline: list[dict[str, Any]]) -> ImageOptions:
    return ImageOptions.of(next((s for s in pipeline if s["type"].endswith("LoadAsDisplayed")), {}))


def write_model(path: Path, config: dict[str, Any], metainfo: dict, state: State) -> None:
    """`state` is the model's own `state_dict()`, in which the backbone has described itself."""
    task: dict[str, Any] = {key: metainfo.get(key) for key in ("classes", "palette", "trained_on")}
    task |= _essentials(config)
    task |= {key: config[key] for key in RECORDED if config.get(key)}
    reading = replace(reading_in(task["pipeline"]), fit="whole")
    # The task's own `trained_on` includes the start's.
    encoder = replace(Checkpoint(path, state).record.encoder, reading=reading, trained_on="")
    write_safetensors(path, state, new_record(encoder, task=task))


def read_model(source: str | Path) -> TaskModel:
    if model := find_model(source):
        return model
    raise UserError(
        f"{source} is no fine-tuned model. Give the work folder of a finished `cmtmae finetune`, "
        f"or its {MODEL_FILE}."
    )


def find_model(source: str | Path) -> TaskModel | None:
    """In a model file, a downstream config's checkpoint or a work folder. None for an encoder."""
    path = Path(source).expanduser()
    if public_name(source) or not path.exists() or (path / "encoder.safetensors").exists():
        return None
    if (path / MODEL_FILE).exists():
        path /= MODEL_FILE
    elif path.is_dir() and not any(path.glob("*.pth")):
        return None
    saved = read_checkpoint(path)
    if saved.stored_record and (task := _with_tuples(saved.record.task)):
        classes = list(task["classes"])
        parts = classes, task["model"], task["pipeline"], saved.state, saved.path
        optional = {key: task.get(key) for key in (*RECORDED, "trained_on")}
        return TaskModel(*parts, saved.record.encoder, **optional)
    config = parse_config(saved.meta.get("cfg"))
    has_head = any(name.split(".")[0].endswith("head") for name in saved.state)
    is_tested = "pipeline" in (config.get("test_dataloader") or {}).get("dataset", {})
    if not (has_head and is_tested and "backbone" in config.get("model", {})):
        return None
    metainfo = saved.meta.get("dataset_meta", {})
    return TaskModel(
        list(metainfo.get("classes", ())),
        **_essentials(config),
        state=saved.state,
        source=saved.path,
        tile=config.get("tile"),
        photo_sizes=config.get("photo_sizes"),
        trained_on=metainfo.get("trained_on"),
    )


def _essentials(config: dict[str, Any]) -> dict[str, Any]:
    model = {**config["model"], "backbone": {**config["model"]["backbone"], "init_cfg": None}}
    if "encoder" in model["backbone"]:  # `CMTMAEPyramid`'s, which has recorded its architecture
        model["backbone"]["encoder"] = None
    model.setdefault("data_preprocessor", config.get("data_preprocessor"))
    return {"model": model, "pipeline": config["test_dataloader"]["dataset"]["pipeline"]}


def _with_tuples(value: Any) -> Any:
    """JSON has none, and OpenMMLab's sizes must be tuples. A neck's widths must be a list."""
    if isinstance(value, dict):
        return {
            key: item if key == "in_channels" else _with_tuples(item) for key, item in value.items()
        }
    if isinstance(value, list):
        numeric = all(isinstance(item, int | float) for item in value)
        return tuple(value) if numeric else list(map(_with_tuples, value))
    return value
