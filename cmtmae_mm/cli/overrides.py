"""Reads the values of `--cfg-options`."""

import ast
import re
from typing import Any

from mmengine.config import DictAction
from mmengine.utils import apply_to

from cmtmae_mm.errors import UserError

SPACE = "\0"  # stands in for a space, since mmengine drops those; no argument can hold it


def overrides(cfg_options: list[str] | None) -> dict[str, Any]:
    """A value is read as mmengine reads it, but keeps its spaces and may hold `dict(...)`."""
    options = {}
    for option in cfg_options or []:
        key, _, text = option.partition("=")
        try:
            options[key] = _value_of(text.strip())
        except (AssertionError, RecursionError, SyntaxError, ValueError):
            raise UserError(
                f"Could not read the value of {key}: {text}\nPut text in quotes, as in "
                "\"KEY=dict(classes=('soil','crop'))\", or write KEY.classes=soil,crop."
            ) from None
    return options


def _value_of(text: str) -> Any:
    if text.lstrip("[( ").startswith(("dict(", "{'", '{"')):
        return _literal(ast.parse(text, mode="eval").body)
    try:
        value = ast.literal_eval(text)
    except (SyntaxError, TypeError, ValueError):
        value = None
    if isinstance(value, list | tuple) and text.startswith(("[", "(")):
        return value  # whose quoted items may hold commas and brackets
    spaced = re.sub(r"(?<=[^ ,(\[]) +(?=[^ ,)\]])", lambda gap: SPACE * len(gap[0]), text)
    value = DictAction._parse_iterable(spaced)
    return apply_to(
        value, lambda item: isinstance(item, str), lambda item: item.replace(SPACE, " ")
    )


def _literal(node: ast.expr) -> Any:
    """As `ast.literal_eval`, with `dict(KEY=VALUE)` too."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List):
        return [_literal(item) for item in node.elts]
    if isinstance(node, ast.Tuple):
        return tuple(_literal(item) for item in node.elts)
    return ast.literal_eval(node)
