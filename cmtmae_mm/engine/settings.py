"""The settings that decide a run's result, which a resumed run must share."""

from typing import Any

from cmtmae_mm.errors import UserError

# These change only speed or memory, or say where things are found.
_FREE = ("with_cp", "compile_blocks", "accumulative_counts", "data_root", "fused", "init_cfg")
_TEACHER_LOCATION = ("type", "name", "model_name", "pretrained")


def run_settings(runner: Any) -> dict[str, Any]:
    config, loop = runner.cfg.to_dict(), runner.train_loop
    sections = {key: config.get(key) for key in ("model", "optim_wrapper", "param_scheduler")}
    sections["auto_scale_lr"] = config.get("auto_scale_lr")
    sections["dataset"] = config["train_dataloader"]["dataset"]
    settings = {k: v for k, v in _flatten(sections).items() if not set(k.split(".")) & {*_FREE}}
    for key in _TEACHER_LOCATION:
        settings.pop(f"model.target_generator.{key}", None)
    teacher = runner.bare_model.target_generator
    return {
        "the teacher's fingerprint": teacher and teacher.fingerprint,
        "the list of images": loop.dataset.files.fingerprint(),
        "the images per step": loop.sampler.step_size,
        "max_epochs": loop.sampler.epochs,
        "the seed": config.get("randomness", {}).get("seed"),
        **settings,
    }


def check_unchanged(
    before: dict[str, Any], now: dict[str, Any], run: object, hint: str = ""
) -> None:
    changes = [
        f"{key} was {before.get(key)} and is now {now.get(key)}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]
    if changes:
        raise UserError(
            f"Cannot resume {run}: {'; '.join(changes[:4])}.\n"
            f"Restore that, or start a new run in another --work-dir.{hint}"
        )


def _flatten(value: Any, name: str = "") -> dict[str, Any]:
    if isinstance(value, dict):
        parts = (_flatten(item, f"{name}.{key}" if name else key) for key, item in value.items())
        return {key: item for part in parts for key, item in part.items()}
    return {name: list(value) if isinstance(value, tuple) else value}
