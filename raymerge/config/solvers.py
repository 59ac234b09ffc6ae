"""Names the solvers. Each is the package of that name in `raymerge/solvers/`."""

from importlib import import_module
from typing import Any

#: The first is the default.
SOLVERS = [
    "two-sided",
    "bmm",
]


def solver_module(method: str, module: str) -> Any:
    """Import a module of a method's package. All merge rules share the package `plain`."""
    package = method.replace("-", "_") if method in SOLVERS else "plain"
    return import_module(f"raymerge.solvers.{package}.{module}")
