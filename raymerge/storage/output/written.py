"""A record of the files that runs have put in an output folder, so that no other is deleted."""

import hashlib
import json
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory

from raymerge.storage import paths
from raymerge.storage.records import parse_record
from raymerge.storage.remote.bucket import MOST_COPIED_BYTES, BucketPath, StoragePath

RECORD, WRITTEN_FORMAT = ".written.json", 1
#: What a user may add to or edit. The run's other files are made again from its journal.
GUARDED = ("model", "recipe.yaml", "front")
# Of a larger file only evenly spread pieces are hashed, which still show any training of it.
_PIECES, _PIECE_BYTES = 512, 2**16
# The first release kept no record, and these are the names that it wrote.
_FIRST_NAMES = re.compile(
    r"recipe\.yaml|front/trial-\d+\.yaml|model/(README\.md|chat_template\.jinja|merges\.txt"
    r"|(heads/[^/]+/)?(config\.json|model\.safetensors)|model-\d+-of-\d+\.safetensors"
    r"|model\.safetensors\.index\.json|(generation|tokenizer|preprocessor)_config\.json"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map)\.json|vocab\.txt|(tokenizer|spiece)\.model)"
)


class WrittenFiles:
    """Tracks the files that raymerge wrote, by content, so an edited one counts as the user's."""

    def __init__(self, out: StoragePath) -> None:
        self._out = out

    def replace(self, name: str, source: Path) -> list[StoragePath]:
        """Put `source`, or nothing if it is absent, in the place of our files under `name`.

        Returns where the user's files have gone that stood in the way of new ones.
        """
        new = {f"{name}/{file}": source / file for file in paths.files_under(source)}
        new |= {name: source} if source.is_file() else {}
        for file, path in new.items():
            self._marks[file] = sorted({*self._marks.get(file, ()), content_mark(path)})
        record = {"format": WRITTEN_FORMAT, "files": self._marks}
        paths.write_bytes(self._out / RECORD, json.dumps(record).encode())
        if isinstance(self._out, BucketPath):
            return self._replace_in_bucket(self._out, name, new)
        target, old = self._out / name, self._out / f".{name}.old"
        # A run that was killed here has left some of the user's files behind.
        moved = self._hand_back(name, old, target)
        if target.exists() or target.is_symlink():
            target.rename(old)
        if new:
            source.rename(target)
        return moved + self._hand_back(name, old, target)

    def recover(self, name: str) -> None:
        """Bring back a folder that a killed run had moved aside, and hadn't yet replaced."""
        if isinstance(self._out, Path) and not (self._out / name).exists():
            with suppress(FileNotFoundError):
                (self._out / f".{name}.old").rename(self._out / name)

    def _hand_back(self, name: str, old: Path, target: Path) -> list[StoragePath]:
        """Delete raymerge's files under `old`, and move the user's to their places in `target`."""
        if not old.is_symlink():
            if not old.exists():
                return []
            has_ours = any(mark.startswith(f"{name}/") for mark in self._marks)
            if old.is_dir() and (has_ours or target.is_dir()):
                parts = [
                    (f"{name}/{child.name}", child, target / child.name) for child in old.iterdir()
                ]
                moved = [place for part in parts for place in self._hand_back(*part)]
                old.rmdir()
                return moved
            if old.is_file() and self.is_ours(name, old):
                old.unlink()
                return []
        target.parent.mkdir(parents=True, exist_ok=True)
        free = target.with_name(target.name + _free_ending(target))
        old.rename(free)
        return [free] if free != target else []

    def _replace_in_bucket(
        self, out: BucketPath, name: str, new: dict[str, Path]
    ) -> list[StoragePath]:
        moved: list[StoragePath] = []
        mark, old, waiting = (
            f"{name}/{paths.MODEL_MARK}",
            _files_at(out, name),
            out / f".{name}.new",
        )
        # Uploaded beside the old files first, so that those outlive an upload that fails.
        staged = {x for x in new if old and new[x].stat().st_size <= MOST_COPIED_BYTES}
        paths.remove(waiting)
        for file in staged:
            (waiting / file).upload(new[file])
        for file in sorted(old, key=lambda file: file != mark):
            if self.is_ours(file, out / file):
                (out / file).unlink()
            elif file in new:
                with TemporaryDirectory() as scratch:
                    (out / file).download(Path(scratch, "copy"))
                    free = out / f"{file}{_free_ending(out / file)}"
                    free.upload(Path(scratch, "copy"))
                moved.append(free)
                (out / file).unlink()
        for file in sorted(new, key=lambda file: file == mark):
            if file in staged:
                (waiting / file).rename(out / file)
            else:
                (out / file).upload(new[file])
        return moved

    def is_ours(self, name: str, place: StoragePath) -> bool:
        mark = content_mark(place) if name in self._marks else ""
        return any(known.startswith(mark) for known in self._marks.get(name, ()))

    @cached_property
    def _marks(self) -> dict[str, list[str]]:
        if (content := paths.read_bytes(path := self._out / RECORD)) is None:
            held = (file for top in GUARDED for file in _files_at(self._out, top))
            return {
                file: [content_mark(self._out / file)]
                for file in filter(_FIRST_NAMES.fullmatch, held)
            }
        return parse_record(path, content, WRITTEN_FORMAT, lambda x: dict(x["files"]), "Delete it.")


def _files_at(out: StoragePath, name: str) -> Collection[str]:
    if paths.size_of(out / name) is not None:
        return [name]
    return [f"{name}/{file}" for file in paths.files_under(out / name)]


def _free_ending(place: StoragePath) -> str:
    """Find an unused suffix to append to a file's name, so that no loader picks the file up."""
    endings = chain(["", ".edited"], (f".edited-{number}" for number in count(2)))
    return next(
        ending for ending in endings if not (place.parent / f"{place.name}{ending}").exists()
    )


def content_mark(place: StoragePath) -> str:
    """Return a file's size and a hash of its content, which is quick at any size."""
    size, content = paths.size_of(place) or 0, hashlib.sha256()
    if size <= _PIECES * _PIECE_BYTES:
        content.update(paths.read_bytes(place) or b"")
    elif isinstance(place, BucketPath):
        # A large file in a bucket is known by its size alone.
        return f"{size}:"
    else:
        with place.open("rb") as file:
            for piece in range(_PIECES):
                file.seek(piece * (size // _PIECES))
                content.update(file.read(_PIECE_BYTES))
    return f"{size}:{content.hexdigest()[:32]}"
