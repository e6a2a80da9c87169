"""demo, pretrain, finetune, evaluate, predict and transfer."""

from pathlib import Path
from typing import Any

from cmtmae_mm import api
from cmtmae_mm.cli.printing import print_result
from cmtmae_mm.errors import UserError
from cmtmae_mm.pretraining.pipeline import verdict_of
from cmtmae_mm.pretraining.verdict import FIGURES

DEMO_STEPS, DEMO_BATCH = 240, 14  # one step shows each sample photo once


def demo(work_dir: Path) -> None:
    api.pretrain(
        None, work_dir, model="mini", recipe="paper", epochs=DEMO_STEPS, batch_size=DEMO_BATCH
    )


def pretrain(as_json: bool, **options: Any) -> None:
    def compute() -> dict[str, Any]:
        folder = api.pretrain(**options).parent
        verdict = verdict_of(folder)._asdict() if as_json else {}
        return {name: value for name, value in verdict.items() if name in FIGURES}

    print_result(compute, as_json)


def finetune(as_json: bool, **options: Any) -> None:
    print_result(lambda: api.finetune(**options), as_json)


def evaluate(as_json: bool, **options: Any) -> None:
    print_result(lambda: api.evaluate(**options), as_json)


def transfer(as_json: bool, **options: Any) -> None:
    print_result(lambda: api.transfer(**options), as_json)


def predict(threshold: list[tuple[str, float]] | None, **options: Any) -> None:
    named = dict(threshold or ())
    if len(named) < len(threshold or ()) or ("" in named and len(named) > 1):
        raise UserError("Give --threshold once for all classes, or once for each as CLASS=T.")
    print(f"Wrote {api.predict(threshold=named.get('', named or None), **options)}")
