"""Lists the store's entries by size and last use, and frees those that no live run needs."""

import re
from dataclasses import dataclass, field

from raymerge.storage import paths
from raymerge.storage.remote.bucket import StoragePath
from raymerge.storage.store.artifacts import LOCKS
from raymerge.storage.store.holds import RUNS, all_uses, changing_holds, live_uses

#: Each is listed as one item, and kept while any run lives.
_SMALL_KINDS = ("hashes", "makings", "replies", "rounds", "steps", "verdicts", "written")
# With a dot first, it is what a killed run left half written.
_ENTRY = re.compile(r"([\w-]+)/(\.?([0-9a-f]{32})(?:\.[^/]*)?)(?:/.*)?")


@dataclass
class Item:
    name: str
    size: int = 0
    last_used: float = 0
    #: The output of the latest run to use it, if that is on record.
    used_by: str = ""
    is_held: bool = False
    #: Its files and folders, from the store's root.
    parts: set[str] = field(default_factory=set)


def take_inventory(root: StoragePath, clean: bool = False) -> list[Item]:
    """List the store's items, largest first. With `clean`, remove those that aren't held."""
    if not root.exists():
        return []
    with changing_holds(root):
        live, items = live_uses(root), _items(root)
        uses = sorted(all_uses(root), key=lambda use: use.time)
        for use in uses:
            for item in (items[name] for name in items.keys() & (use.artifacts or ())):
                item.last_used, item.used_by = max(item.last_used, use.time), use.out
        for item in items.values():
            item.is_held = any(item.name in _SMALL_KINDS or use.holds(item.name) for use in live)
        if clean:
            ended = {use.id for use in uses} - {use.id for use in live}
            parts = [part for item in items.values() if not item.is_held for part in item.parts]
            for part in (*parts, *(f"{RUNS}/{id_}.json" for id_ in ended)):
                paths.remove(root / part)
    return sorted(items.values(), key=lambda item: -item.size)


def _items(root: StoragePath) -> dict[str, Item]:
    items: dict[str, Item] = {}
    for path, (size, written) in paths.files_under(root).items():
        if (match := _ENTRY.fullmatch(path)) and match[1] not in (RUNS, LOCKS):
            kind, part, key = match.groups()
            name = kind if kind in _SMALL_KINDS else f"{kind}/{key}"
            item = items.setdefault(name, Item(name))
            item.size, item.last_used = item.size + size, max(item.last_used, written)
            item.parts.add(f"{kind}/{part}")
    return items
