"""A function for each command. It takes the arguments that arguments.py declares."""

import json
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from cmtmae_mm import api
from cmtmae_mm.cli import configs
from cmtmae_mm.cli.printing import (
    davis_table,
    output_to_stderr,
    print_findings,
    print_result,
    probe_table,
    rehearsal_findings,
)
from cmtmae_mm.data.fits import fit_image
from cmtmae_mm.data.ranges import files_for_embedding
from cmtmae_mm.data.sources.photos import gather_photos
from cmtmae_mm.doctor.installation import examine
from cmtmae_mm.doctor.rehearsal import rehearse
from cmtmae_mm.engine.request import recorded_weights
from cmtmae_mm.errors import UserError
from cmtmae_mm.evaluation.davis.comparison import COMPARE_FOLDER, write_comparisons
from cmtmae_mm.evaluation.davis.propagation import segment_videos
from cmtmae_mm.evaluation.davis.scores import score_results
from cmtmae_mm.evaluation.embed import write_features
from cmtmae_mm.evaluation.features import stream_features
from cmtmae_mm.image_options import ImageOptions
from cmtmae_mm.models.from_checkpoint import load_pretraining_model
from cmtmae_mm.pretraining.pipeline import verdict_of
from cmtmae_mm.pretraining.verdict import FIGURES
from cmtmae_mm.runtime.devices import best_device
from cmtmae_mm.runtime.outputs import output_files
from cmtmae_mm.viz.panels import draw_panels
from cmtmae_mm.weights.encoder_file import ENCODER_FILE, read_encoder

DEMO_STEPS, DEMO_BATCH = 240, 14  # one step shows each sample photo once
MOST_SHOWN = 1000  # rows that `show` draws


# Pre-training.


def demo(work_dir: Path) -> None:
    api.pretrain(
        None, work_dir, model="mini", recipe="paper", epochs=DEMO_STEPS, batch_size=DEMO_BATCH
    )


def pretrain(as_json: bool, **options: Any) -> None:
    if not as_json:
        api.pretrain(**options)
        return
    with output_to_stderr():
        work_dir = api.pretrain(**options).parent
        verdict = verdict_of(work_dir)._asdict()
    print(json.dumps({name: value for name, value in verdict.items() if name in FIGURES}))


def doctor(
    teacher: str | None,
    train: str | None,
    devices: int | None,
    cfg_options: list[str] | None,
    as_json: bool,
) -> None:
    if train is None:
        if devices is not None or cfg_options or as_json:
            raise UserError("--devices, --cfg-options and --json go with --train.")
        print_findings(examine(teacher))
        return
    with output_to_stderr():
        rehearsal = rehearse(train, devices, teacher, configs.overrides(cfg_options))
    with output_to_stderr() if as_json else nullcontext():
        print_findings(rehearsal_findings(rehearsal))
    if as_json:
        print(json.dumps(rehearsal.as_json()))


# Fine-tuned models.


def finetune(as_json: bool, **options: Any) -> None:
    print_result(lambda: api.finetune(**options), as_json)


def evaluate(as_json: bool, **options: Any) -> None:
    print_result(lambda: api.evaluate(**options), as_json)


def predict(threshold: list[tuple[str, float]] | None, **options: Any) -> None:
    """Each threshold comes with its class's name, which is empty if it holds for all."""
    pairs = threshold or []
    by_class = dict(pairs)
    is_for_all = "" in by_class
    if len(by_class) < len(pairs) or (is_for_all and len(pairs) > 1):
        raise UserError("Give --threshold once for all classes, or once for each as CLASS=T.")
    written = api.predict(threshold=by_class[""] if is_for_all else by_class or None, **options)
    print(f"Wrote {written}")


def export(output: Path, **options: Any) -> None:
    difference = api.export(output=output, **options)
    print(f"Wrote {output}. Its outputs differ from the original's by at most {difference:.1e}.")


# Encoders.


def probe(as_json: bool, **options: Any) -> None:
    print_result(lambda: api.probe(**options), as_json, probe_table)


def embed(
    encoder: str,
    images: list[str],
    output: Path,
    pool: str,
    standardise: list[str] | None,
    image_size: tuple[int, int] | None,
    exclude: list[str] | None,
    **image_options: Any,
) -> None:
    files = gather_photos(images, exclude)
    options = ImageOptions(**image_options)
    loaded = api.encoder_on_device(encoder, image_size)
    if standardise is not None:
        loaded, options = api.standardised_encoder(loaded, standardise, pool, exclude, options)
    files = files_for_embedding(files, loaded.spec.reading, options)
    print(files.summary(), flush=True)

    batches = stream_features(loaded, files, pool)
    facts = {
        "encoder": recorded_weights(encoder),
        "image_size": loaded.spec.image_size,
        "grid": loaded.spec.grid,
        "pool": pool,
    }
    with output_files("embed", output) as folder, folder.write(output.name) as partial:
        shape, seen = write_features(batches, files.root, partial, **facts)
    print(f"Wrote features of shape {shape} to {output}. They saw {seen:.0%} of the images.")


def show(
    checkpoint: Path,
    images: list[str],
    output: Path,
    image_size: tuple[int, int] | None,
    exclude: list[str] | None,
    **image_options: Any,
) -> None:
    files = gather_photos(images, exclude)
    if any(files.path(index).resolve() == output.resolve() for index in range(len(files))):
        raise UserError(f"{output} is one of the images. Choose another -o.")
    if len(files) > MOST_SHOWN:
        raise UserError(f"These are {len(files):,} images, and `show` draws {MOST_SHOWN} at most.")

    model = load_pretraining_model(checkpoint, image_size).to(best_device())
    is_finished = (checkpoint / ENCODER_FILE).is_file()  # then that file records the best fit
    weights = read_encoder(checkpoint) if is_finished else model.encoder_weights()
    files = files_for_embedding(files, weights.spec.reading, ImageOptions(**image_options))
    fitted = [fit_image(source, model.input_size, files.reading) for source in files.sources()]
    rows = sum(len(image.tiles) for image in fitted)
    if rows > MOST_SHOWN:
        raise UserError(f"These make {rows:,} tiles, and `show` draws {MOST_SHOWN:,} at most.")

    with output_files("show", output) as folder, folder.write(output.name) as partial:
        draw_panels(model, torch.cat([image.tiles for image in fitted])).save(partial, "PNG")
    seen = sum(image.seen for image in fitted) / len(fitted)
    print(files.summary())
    print(f"Wrote {output}, with {rows} rows and {seen:.0%} of the images.")


# Benchmarks.


def transfer(as_json: bool, **options: Any) -> None:
    print_result(lambda: api.transfer(**options), as_json)


def davis(as_json: bool, **options: Any) -> None:
    print_result(lambda: _davis_scores(**options), as_json, davis_table)


def _davis_scores(encoder: str, root: Path, output: Path, split: str, compare: str | None) -> dict:
    first = api.encoder_on_device(encoder)
    if compare is None:
        segment_videos(first, root, output, split)
        return score_results(output, root, split)

    second = api.encoder_on_device(compare)  # a wrong name is met before the first one's work
    second_output = output / COMPARE_FOLDER / "masks"
    segment_videos(first, root, output, split)
    segment_videos(second, root, second_output, split)
    scores = score_results(output, root, split)
    scores["compare"] = score_results(second_output, root, split)
    runs = [(encoder, output), (compare, second_output)]
    write_comparisons(root, split, runs, output / COMPARE_FOLDER)
    return scores


def davis_score(results: Path, root: Path, split: str, as_json: bool) -> None:
    print_result(lambda: score_results(results, root, split), as_json, davis_table)


COMMANDS: dict[str, Callable[..., Any]] = {
    "demo": demo,
    "pretrain": pretrain,
    "doctor": doctor,
    "select": api.select,
    "finetune": finetune,
    "evaluate": evaluate,
    "predict": predict,
    "probe": probe,
    "embed": embed,
    "show": show,
    "export": export,
    "transfer": transfer,
    "davis": davis,
    "davis-score": davis_score,
    "train": configs.train,
    "test": configs.test,
}
