"""demo and pretrain."""

import json
from pathlib import Path
from typing import Any

from cmtmae_mm.auto import pipeline
from cmtmae_mm.auto.verdict import FIGURES
from cmtmae_mm.cli.common import (
    output_to_stderr,
)

DEMO_STEPS, DEMO_BATCH = 240, 14  # one step shows each sample photo once


def demo(work_dir: Path) -> None:
    pipeline.pretrain(
        None, work_dir, model="mini", recipe="paper", epochs=DEMO_STEPS, batch_size=DEMO_BATCH
    )


def pretrain(as_json: bool, **options: Any) -> None:
    if not as_json:
        pipeline.pretrain(**options)
        return
    with output_to_stderr():
        verdict = pipeline.verdict_of(pipeline.pretrain(**options).parent)
    print(json.dumps({name: getattr(verdict, name) for name in FIGURES}))
