"""A fine-tuned model with all that is needed to use it."""

import ast
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save

from cmtmae_mm.errors import UserError
from cmtmae_mm.weights.atomic import atomic_write
from cmtmae_mm.weights.checkpoints import (
    check_version,
    header_of,
    read_checkpoint,
    read_weights_file,
)
from cmtmae_mm.weights.keys import State
from cmtmae_mm.weights.public import public_name
from cmtmae_mm.weights.spec import Reading

MODEL_FILE = "model.safetensors"
TASK_OF = {
    "ImageClassifier": "classify",
    "EncoderDecoder": "segment",
    "FasterRCNN": "detect",
    "MaskRCNN": "detect",
}


class TaskModel(NamedTuple):
    classes: list[str]
    model: dict[str, Any]  # its config
    pipeline: list[dict[str, Any]]  # that of the test set
    state: State
    source: Path

    @property
    def task(self) -> str:
        return TASK_OF[self.model["type"]]

    @property
    def reading(self) -> Reading:
        return reading_in(self.pipeline)


def reading_in(pipeline: list[dict[str, Any]]) -> Reading:
    return Reading.of(next((s for s in pipeline if s["type"].endswith("LoadAsDisplayed")), {}))


def write_model(path: Path, config: dict[str, Any], metainfo: dict, state: State) -> None:
    """`state` is the model's own `state_dict()`, in which the backbone has described itself."""
    labels = {"classes": metainfo["classes"], "palette": metainfo.get("palette")}
    header = (header_of(state) or {}) | {"task": labels | _essentials(config)}
    reading = reading_in(header["task"]["pipeline"]).overridden(Reading(fit="whole"))
    header["encoder"] = header["encoder"] | {"reading": asdict(reading)}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
    with atomic_write(path) as partial:
        partial.write_bytes(save(tensors, metadata={"cmtmae": json.dumps(header)}))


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
    if path.is_dir() and not (path / MODEL_FILE).exists():
        if not any(path.glob("*.pth")):
            return None
        path, content = read_checkpoint(path)
    else:
        content = read_weights_file(path := path / MODEL_FILE if path.is_dir() else path)
    header, meta = header_of(content) or {}, content.get("meta", {})
    check_version(header.get("format_version", 1), path)
    if "task" in header:
        facts = _with_tuples(header["task"])
        return TaskModel(
            list(facts["classes"]), facts["model"], facts["pipeline"], content["state_dict"], path
        )
    if not any(name.split(".")[0].endswith("head") for name in content.get("state_dict", ())):
        return None
    config = _parse_config(meta.get("cfg", ""))
    if config.get("model", {}).get("type") not in TASK_OF or "test_dataloader" not in config:
        return None
    classes = list(meta.get("dataset_meta", {}).get("classes", ()))
    return TaskModel(classes, **_essentials(config), state=content["state_dict"], source=path)


def _essentials(config: dict[str, Any]) -> dict[str, Any]:
    model = {**config["model"], "backbone": {**config["model"]["backbone"], "init_cfg": None}}
    model.setdefault("data_preprocessor", config.get("data_preprocessor"))
    return {"model": model, "pipeline": config["test_dataloader"]["dataset"]["pipeline"]}


def _with_tuples(value: Any) -> Any:
    """JSON has none, and OpenMMLab's sizes must be tuples."""
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    if isinstance(value, list):
        numeric = all(isinstance(item, int | float) for item in value)
        return tuple(value) if numeric else list(map(_with_tuples, value))
    return value


class _DictLiterals(ast.NodeTransformer):
    def visit_Call(self, call: ast.Call) -> ast.AST:
        self.generic_visit(call)
        names: Any = [ast.Constant(keyword.arg) for keyword in call.keywords]
        return call.args[0] if call.args else ast.Dict(names, [k.value for k in call.keywords])


def _parse_config(text: str) -> dict[str, Any]:
    """mmengine saves a config as a program of plain assignments, which need not be run."""
    try:
        lines: Any = _DictLiterals().visit(ast.parse(text)).body
        return {line.targets[0].id: ast.literal_eval(line.value) for line in lines}
    except (SyntaxError, ValueError, AttributeError):
        return {}
