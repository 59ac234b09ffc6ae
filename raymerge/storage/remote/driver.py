"""The driver's files, as a process on another node reaches them."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from raymerge.storage.remote.copies import mirror, mirror_folder, place_for
from raymerge.storage.remote.interface import RemotePath, Stamp, stamp_of


class Driver(Protocol):
    @property
    def shares_store(self) -> bool:
        """Whether this node sees the driver's own store folder, as on a shared file system."""
        ...

    def path(self, path: Path) -> RemotePath: ...

    def model_files(self, folder: Path) -> dict[str, Stamp]: ...


# A process's own state, since checkpoints are found and passed around before Ray has started.
_driver: Driver | None = None
_reached: dict[Path, Path] = {}


def work_for(driver: Driver | None) -> None:
    """Set the driver whose files this process fetches. Pass None on the driver's own node."""
    global _driver
    _driver = driver
    _reached.clear()


def distant_driver() -> Driver | None:
    return _driver


def localize(path: Path) -> Path:
    """Return a local path for one of the job's files or checkpoints, fetching it if need be."""
    if _driver is None:
        return path
    if path not in _reached:
        with_its_folder = path.parent in _reached and (_reached[path.parent] / path.name).is_file()
        here = _reached[path.parent] / path.name if with_its_folder else _fetch(_driver, path)
        _reached[path] = _reached[here] = here
    return _reached[path]


def _fetch(driver: Driver, path: Path) -> Path:
    stamp = driver.path(path).stamp()
    folder, files = (path.parent, {path.name: stamp}) if stamp else (path, driver.model_files(path))
    if not files or all(stamp_of(folder / name) == expected for name, expected in files.items()):
        return path
    copy = place_for("inputs", folder)
    # If there is a copy, the hub has refused this node before.
    if not copy.exists() and (snapshot := _from_hub(folder, files)):
        return snapshot / path.name if stamp else snapshot
    if stamp:
        return mirror(driver.path(path), stamp, copy / path.name)
    return mirror_folder(driver.path(folder), files, copy)


def _from_hub(folder: Path, files: Mapping[str, Stamp]) -> Path | None:
    """Fetch a snapshot from the hub, sparing the driver's network, or return None if refused."""
    kind, _, name = folder.parent.parent.name.partition("--")
    if kind == "models" and folder.parent.name == "snapshots":
        from huggingface_hub import snapshot_download

        # The hub's errors share no base class with its HTTP layer's.
        with suppress(Exception):
            wanted = {"revision": folder.name, "allow_patterns": list(files)}
            snapshot = Path(snapshot_download(name.replace("--", "/"), **wanted))  # type: ignore[call-overload]
            if all((snapshot / file).stat().st_size == files[file].size for file in files):
                return snapshot
    return None
