"""`cmtmae export`: an encoder or a fine-tuned model, as a folder that loads without us."""

from dataclasses import replace
from pathlib import Path

from cmtmae_mm.errors import UserError
from cmtmae_mm.models.encoder import Encoder, load_encoder
from cmtmae_mm.serve.predictor import Predictor
from cmtmae_mm.tasks import task_of
from cmtmae_mm.tasks.base import Task
from cmtmae_mm.tasks.exports import ExportJob
from cmtmae_mm.weights.exports import export_encoder, warn_of_reading
from cmtmae_mm.weights.exports.card import model_card
from cmtmae_mm.weights.model_file import TaskModel, find_model
from cmtmae_mm.weights.spec import EncoderSpec, EncoderWeights


def export(
    source: str | Path | Encoder, to: str, output: str | Path, *, encoder_only: bool = False
) -> float:
    """Does what `cmtmae export` does, and returns the largest difference from the original."""
    folder = Path(output).expanduser()
    if isinstance(source, Encoder):
        on_cpu = Encoder(EncoderWeights(source.spec, source.backbone.state_dict()))
        return export_encoder(on_cpu, to, folder)
    model = None if encoder_only else find_model(source)
    if model and task_of(model.model):
        return _export_model(model, to, folder)
    return export_encoder(load_encoder(source), to, folder)


def _export_model(saved: TaskModel, to: str, folder: Path) -> float:
    predictor = Predictor.of(saved)
    task = predictor.task
    spec = saved.spec if saved.spec and saved.spec.is_timm else load_encoder(saved.source).spec
    spec = replace(spec, reading=saved.reading)
    _check_format(to, task, saved, spec)
    warn_of_reading(saved.reading)

    card = model_card(spec, to, task.name, saved.input_size)
    if saved.input_size and saved.input_size != spec.image_size:  # a pyramid's is not its ViT's
        spec = replace(spec, patch_size=1, grid=saved.input_size)
    job = ExportJob(
        saved=saved,
        network=predictor.network,
        spec=spec,
        task_name=task.name,
        outputs=task.export_outputs,
        to=to,
        folder=folder,
        card=card,
    )
    return task.export(job)


def _check_format(to: str, task: Task, saved: TaskModel, spec: EncoderSpec) -> None:
    formats = [name for name in task.export_formats if name != "transformers" or not spec.is_timm]
    if to in formats:
        return
    if formats:
        message = f"This {saved.model['type']} exports --to {' or '.join(formats)}."
    else:
        message = f"A model for `{task.name}` cannot be exported whole."
    if not spec.is_timm:
        message += " For its encoder alone, add --encoder-only."
    raise UserError(message)
