"""From what format versions 2 and 3 stored to today's form. `compat/format1.py` comes before it."""

from typing import Any

# Runs record the defaults that they began with since version 4. These have changed since version 3.
DEFAULTS_OF_VERSION_3 = {
    "CMTMAE": {"centre_teacher": False, "scale_teacher": False, "suit_mini": False, "alpha": 0.3}
}


def upgraded_from_version_3(record: dict[str, Any]) -> dict[str, Any]:
    """A pre-training record with the defaults that its run had."""
    if not record.get("model"):
        return record
    model = DEFAULTS_OF_VERSION_3["CMTMAE"] | record["model"]
    return record | {"model": model, "defaults": dict(DEFAULTS_OF_VERSION_3)}
