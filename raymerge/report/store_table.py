"""What `raymerge store` prints."""

from datetime import datetime

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from raymerge.errors import RaymergeError
from raymerge.storage.remote.bucket import StoragePath
from raymerge.storage.store.artifacts import Store
from raymerge.storage.store.inventory import take_inventory


def show_store(root: StoragePath | None, clean: bool) -> None:
    place = Store(root).place
    if root and not place.exists():
        raise RaymergeError(
            f"{root} holds no store. Name the folder that has `{place.name}` in it."
        )
    items = take_inventory(place, clean)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    size, used_by = Column("Size", justify="right"), Column("Used by", overflow="fold")
    table = Table("Entry", size, "Last used", "Held", used_by, box=None)
    for item in (item for item in items if item.is_held or not clean):
        kind, slash, key = item.name.partition("/")
        used, held = f"{datetime.fromtimestamp(item.last_used):%Y-%m-%d %H:%M}", item.is_held
        table.add_row(kind + slash + key[:8], decimal(item.size), used, "yes" * held, item.used_by)
    if table.rows:
        console.print(table, "")
    total, free = (sum(x.size for x in items if not x.is_held or every) for every in (True, False))
    if clean:
        console.print(f"Freed {decimal(free)} of {place.parent}.", end=" ")
        console.print(f"Live runs hold {decimal(total - free)}.")
    else:
        console.print(f"{place.parent} holds {decimal(total)}. --clean would free {decimal(free)}.")
