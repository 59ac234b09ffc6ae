"""Paths in a bucket of Amazon S3 or its like, Google Cloud Storage, or Azure Blob Storage."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from raymerge.errors import RaymergeError
from raymerge.storage.remote.clouds import CLOUDS, client_for
from raymerge.storage.remote.interface import Stamp

URI_FORMS = "s3://BUCKET/KEY, gs://BUCKET/KEY or az://CONTAINER/KEY"
# Python's Path makes one slash of the two.
_URI = re.compile(rf"({'|'.join(CLOUDS)}):/+(.*)|([a-z][a-z0-9+]+)://(.*)", re.I | re.DOTALL)
_BUCKET_NAME = re.compile(r"[\w.-]+", re.ASCII)
_CODE = re.compile(r"<Code>(\w+)</Code>|status code: (\d+)")
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")
_ABSENT = ("FileNotFoundError", "NotFoundError")
_CONFLICTS = ("AlreadyExistsError", "PreconditionError", *_ABSENT)
# An upload may have 10,000 pieces.
_PIECE_BYTES, _PIECES_AT_ONCE = 16 * 2**20, 10
#: What S3 copies in one request.
MOST_COPIED_BYTES = 5 * 10**9

#: What a conditional write must know of a file. Google goes by its generation, not its tag.
Version = dict[str, str]


@dataclass(frozen=True)
class BucketPath:
    bucket: str
    key: str
    scheme: str = "s3"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> Self:
        return replace(self, key=f"{self.key}/{name}".lstrip("/"))

    @property
    def parent(self) -> Self:
        return replace(self, key=self.key.rpartition("/")[0])

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    def stamp(self) -> Stamp | None:
        if self.key:
            with self._asking(*_ABSENT) as client:
                return _stamp(client.head(self.key))
        return None

    def listing(self) -> dict[str, Stamp]:
        """List every file under this path, by its relative name."""
        return {name: _stamp(item) for name, item in self.objects().items()}

    def objects(self) -> dict[str, Any]:
        """Return the metadata of every object under this path, by its relative name."""
        prefix = (self / "").key
        with self._asking() as client:
            return {
                item["path"].removeprefix(prefix): item
                for item in client.list(self.key).collect()
                # A folder's marker is listed like an empty file, without its last slash.
                if item["path"].startswith(prefix)
                and (item["size"] or replace(self, key=item["path"]).stamp())
            }

    def exists(self) -> bool:
        return bool(self.stamp() or self.listing())

    def read(self) -> tuple[bytes, Version] | None:
        """Return the content and its version, or None if there is no such file."""
        with self._asking(*_ABSENT) as client:
            found = client.get(self.key)
            version = _version(found.meta)
            return bytes(found.bytes()), version
        return None

    def write(self, content: bytes) -> None:
        with self._asking() as client:
            client.put(self.key, content, chunk_size=_PIECE_BYTES)

    def write_over(self, version: Version | None, content: bytes) -> Version | None:
        """Write if the file is at `version` (None: absent). Return the new version, or None."""
        with self._asking(*_CONFLICTS) as client:
            return _version(client.put(self.key, content, mode=version or "create"))
        # A request that is sent again, after its answer was lost, is refused for its own write.
        found = self.read()
        return found[1] if found and found[0] == content else None

    def download(self, target: Path) -> None:
        """Download one version of the file in parallel streams, since a cloud throttles each."""
        with self._asking() as client:
            found = client.head(self.key)

        def fetch(start: int) -> None:
            options = {"range": (start, start + _PIECE_BYTES), "if_match": found["e_tag"]}
            with self._asking() as client:
                piece = client.get(self.key, options=options).bytes()
            with target.open("r+b") as file:
                file.seek(start)
                file.write(piece)

        target.write_bytes(b"")
        with ThreadPoolExecutor(_PIECES_AT_ONCE) as threads:
            list(threads.map(fetch, range(0, found["size"], _PIECE_BYTES)))

    def upload(self, source: Path) -> None:
        with source.open("rb") as file, self._asking() as client:
            client.put(self.key, file, chunk_size=_PIECE_BYTES, max_concurrency=_PIECES_AT_ONCE)

    def rename(self, target: "BucketPath") -> None:
        """Move a file of up to `MOST_COPIED_BYTES` within its bucket, with no download."""
        with self._asking() as client:
            client.rename(self.key, target.key)

    def unlink(self) -> None:
        with self._asking(*_ABSENT) as client:
            client.delete(self.key)

    @contextmanager
    def _asking(self, *expected: str) -> Iterator[Any]:
        """Yield the client, and explain its errors. Those of an `expected` type are swallowed."""
        try:
            yield client_for(self.scheme, self.bucket)
        except RaymergeError:
            raise
        except Exception as error:  # obstore raises Python's own errors too, and boto3's.
            # Only the code, since a message may repeat the request's credentials.
            codes = [named or status for named, status in _CODE.findall(str(error))]
            code = max(codes, key=str.isalpha, default=None)
            if type(error).__name__ not in expected or code in _NO_BUCKET:
                said = f"said {code}" if code else f"gave no answer ({type(error).__name__})"
                raise RaymergeError(f"{self}: the storage {said}. {self._remedy(code)}") from None

    def _remedy(self, code: str | None) -> str:
        if code in _NO_BUCKET:
            return "Make the bucket, or correct its name."
        if code in ("XMinioStorageFull", "QuotaExceeded", "InsufficientStorage"):
            return "Free some of it, and run the command again."
        if code == "NotImplemented":
            return "Use storage that has conditional writes."
        return f"Check {CLOUDS[self.scheme].settings} on every node, and run the command again."


StoragePath = Path | BucketPath


def is_uri(text: object) -> bool:
    return bool(_URI.fullmatch(str(text)))


def as_storage_path(given: str | os.PathLike[str] | BucketPath) -> StoragePath:
    if isinstance(given, BucketPath):
        return given
    if not (match := _URI.fullmatch(os.fspath(given))):
        return Path(given).expanduser()
    scheme, rest = (match[1] or match[3]).lower(), match[2] or match[4] or ""
    if scheme == "file":
        return Path(rest)
    if scheme not in CLOUDS:
        raise RaymergeError(f"{scheme}:// isn't read. Give a path, {URI_FORMS}.")
    bucket, *parts = rest.split("/")
    if not _BUCKET_NAME.fullmatch(bucket) or {".", ".."} & {bucket, *parts}:
        # Not repeated, since it may hold a secret.
        raise RaymergeError(f"Write {URI_FORMS}, with any credentials in the environment.")
    return BucketPath(bucket, "/".join(filter(None, parts)), scheme)


def _stamp(item: Any) -> Stamp:
    # Azure quotes a tag in a file's headers, but not in a listing.
    return Stamp(item["size"], item["e_tag"].strip('"'))


def _version(item: Any) -> Version:
    return {key: item[key] for key in ("e_tag", "version") if item[key]}
