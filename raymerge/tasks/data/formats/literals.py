"""A list or an object in a table's cell, as JSON, Python or NumPy writes one."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[-+]?\d[\d.]*(?:[eE][-+]?\d+)?|[\w.]+|\S""", re.DOTALL
)
_JOINING, _CLOSING = set("[{(,:="), set("]})(,:=")
_NUMPY_CALL = re.compile(r"array|list|(np|numpy)\.\w+")


def parse_literal(text: str) -> Any:
    """Return the list or object that a text spells, or None if it spells none."""
    if not text.lstrip().startswith(("[", "{")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # Python warns of an unknown escape in a string, and keeps it.
    with (
        suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        value = _evaluated(ast.parse(_with_commas(text), mode="eval").body)
        return value if isinstance(value, list | dict) else None
    return None


def _with_commas(text: str) -> str:
    """Put back the commas that NumPy leaves out, without which Python joins 'a' 'b' into 'ab'."""
    tokens, depth = ["("], 0
    for token in _TOKEN.findall(text):
        if depth and tokens[-1] not in _JOINING and token not in _CLOSING:
            tokens.append(",")
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        tokens.append(token)
    return " ".join(tokens[1:])


def _evaluated(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Call) and node.args and _NUMPY_CALL.fullmatch(ast.unparse(node.func)):
        return _evaluated(node.args[0])
    if isinstance(node, ast.List | ast.Set):
        return list(map(_evaluated, node.elts))
    if isinstance(node, ast.Dict):
        return dict(zip(map(_evaluated, node.keys), map(_evaluated, node.values), strict=True))
    if node is None or (value := ast.literal_eval(node)) is ...:
        raise ValueError("NumPy has left out the middle of a long list.")
    return value
