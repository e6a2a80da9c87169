"""finetune and predict."""

import json
from typing import Any

from cmtmae_mm import api
from cmtmae_mm.cli.common import (
    output_to_stderr,
)


def finetune(as_json: bool, **options: Any) -> None:
    if not as_json:
        api.finetune(**options)
        return
    with output_to_stderr():
        figures = api.finetune(**options)
    print(json.dumps(figures))


def predict(**options: Any) -> None:
    print(f"Wrote {api.predict(**options)}")
