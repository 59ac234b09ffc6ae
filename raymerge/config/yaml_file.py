"""Reading YAML, with an error by line for what is wrong, repeated or too large."""

from pathlib import Path
from typing import Any

import yaml

from raymerge.errors import RaymergeError
from raymerge.storage.text import read_text

MAX_BYTES, MAX_LEVELS, MAX_VALUES = 10**6, 32, 10**6


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._level = 0
        #: Each whole node's values and levels, with its aliases written out.
        self._sizes: dict[int, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark
        self._level += 1
        node = super().compose_node(parent, index) if self._level <= MAX_LEVELS else None
        self._level -= 1
        values, levels = self._size(node) if node else (0, MAX_LEVELS + 1)
        if levels > MAX_LEVELS:
            raise _refusal(f"this is nested over {MAX_LEVELS} deep", mark)
        if values > MAX_VALUES:
            raise _refusal(f"with its aliases, this has over {MAX_VALUES:,} values", mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a repeated key, of which YAML would silently keep the last."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal("a key must be a word", key.start_mark)
            if key.value in seen:
                raise _refusal(f"'{key.value}' is given twice", key.start_mark)
            seen.add(key.value)
        return node

    def _size(self, node: yaml.Node) -> tuple[int, int]:
        if node.end_mark is None:
            raise _refusal("this contains itself", node.start_mark)
        if id(node) not in self._sizes:
            children = [] if isinstance(node, yaml.ScalarNode) else node.value
            if isinstance(node, yaml.MappingNode):
                children = [value for _, value in children]
            sizes = [self._sizes[id(child)] for child in children]
            deepest = max((levels for _, levels in sizes), default=0)
            self._sizes[id(node)] = 1 + sum(values for values, _ in sizes), 1 + deepest
        return self._sizes[id(node)]


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def read_yaml(path: Path) -> tuple[yaml.Node | None, Any]:
    """Gives the nodes, which know their lines, and the content."""
    text = read_text(path, MAX_BYTES)
    try:
        return yaml.compose(text, _Loader), yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "Correct the YAML there."
        if "double-quoted" in str(error.context) and "escape" in str(error.problem):
            fix = "Put a Windows path in single quotes, or write it with /."
        if "'\\t'" in str(error.problem):
            fix = "Indent with spaces."
        raise RaymergeError(f"{path}{line}: {error.problem}. {fix}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise RaymergeError(f"{path}: this can't be read as YAML: {error}") from None
