"""Reads the config that mmengine saves in a checkpoint, without running it."""

import ast
import math
from typing import Any


def parse_config(text: object) -> dict[str, Any]:
    """Returns the values that the text assigns, or nothing if it is no Python.

    mmengine writes plain assignments. Any other statement is skipped, and an expression that is
    no literal is kept as its text.
    """
    if not isinstance(text, str):
        return {}
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError):
        return {}
    config = {}
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                config[name] = _value_of(value)
    return config


def _value_of(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return {keyword.arg: _value_of(keyword.value) for keyword in keywords}
        case ast.Call(func=ast.Name(id="dict"), args=[braces], keywords=[]):
            return _value_of(braces)
        case ast.Dict(keys=keys, values=values):
            return {
                key.value: _value_of(value)
                for key, value in zip(keys, values, strict=True)
                if isinstance(key, ast.Constant)
            }
        case ast.List(elts=items):
            return [_value_of(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_value_of(item) for item in items)
        case ast.Name(id="inf"):
            return math.inf
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return ast.unparse(node)
