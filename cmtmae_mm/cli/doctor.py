"""doctor."""

import json
from contextlib import nullcontext

from cmtmae_mm.cli.configs import overrides
from cmtmae_mm.cli.printing import output_to_stderr
from cmtmae_mm.doctor.installation import Finding, examine
from cmtmae_mm.doctor.rehearsal import Rehearsal, rehearse
from cmtmae_mm.errors import UserError
from cmtmae_mm.runtime.devices import GIB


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
        for finding in examine(teacher):
            _print(finding)
        return
    with output_to_stderr():
        found = rehearse(train, devices, teacher, overrides(cfg_options))
    with output_to_stderr() if as_json else nullcontext():
        for finding in _findings(found):
            _print(finding)
    if as_json:
        print(json.dumps(found.as_json()))


def _print(finding: Finding) -> None:
    print(f"{finding.level:<8}{finding.text}", flush=True)


def _findings(found: Rehearsal) -> list[Finding]:
    stages = [
        f"Stage {stage}: {trial.images_per_second:,.1f} images/s in {trial.precision}, "
        f"{trial.step_size:,} a step, {trial.peak_bytes / GIB:.1f} GiB at most in a process. "
        f"The schedule's {found.images_seen:,.0f} images would take {_time(found.days(stage))}."
        for stage, trial in found.trials.items()
    ]
    if len(stages) > 1:
        stages.append(f"Both stages, at that length each: {_time(sum(map(found.days, (1, 2))))}.")
    return [
        *(Finding("ok", text) for text in stages),
        *(Finding("ok" if check.passed else "problem", check.text) for check in found.checks),
        *(Finding("note", text) for text in found.notes),
    ]


def _time(days: float) -> str:
    if days >= 1:
        return f"{days:,.1f} days"
    return f"{24 * days:.1f} hours" if 24 * days >= 1 else f"{24 * 60 * days:.1f} minutes"
