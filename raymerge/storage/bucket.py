"""Paths in S3-compatible storage. The endpoint and the credentials are boto3's own settings."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from raymerge.errors import RaymergeError
from raymerge.storage.remote import Stamp

# Python's Path makes one slash of the two.
_URI = re.compile(r"(s3):/+(.*)|([a-z][a-z0-9+]+)://(.*)", re.IGNORECASE | re.DOTALL)
_BUCKET_NAME = re.compile(r"[\w.-]+", re.ASCII)
_ABSENT = ("404", "NoSuchKey")
_CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict", *_ABSENT)


@dataclass(frozen=True)
class S3Path:
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.bucket, f"{self.key}/{name}".lstrip("/"))

    @property
    def parent(self) -> Self:
        return type(self)(self.bucket, self.key.rpartition("/")[0])

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    def stamp(self) -> Stamp | None:
        if self.key:
            with self._asking(*_ABSENT) as client:
                found = client.head_object(Bucket=self.bucket, Key=self.key)
                return Stamp(found["ContentLength"], found["ETag"])
        return None

    def listing(self) -> dict[str, Stamp]:
        """List every file under this path, by its relative name."""
        return {name: Stamp(item["Size"], item["ETag"]) for name, item in self.objects().items()}

    def objects(self) -> dict[str, Any]:
        """Return what the storage says of every file under it, by its relative name."""
        prefix = (self / "").key
        with self._asking() as client:
            pages = client.get_paginator("list_objects_v2")
            return {
                item["Key"].removeprefix(prefix): item
                for page in pages.paginate(Bucket=self.bucket, Prefix=prefix)
                for item in page.get("Contents", [])
                if not item["Key"].endswith("/")
            }

    def exists(self) -> bool:
        return bool(self.stamp() or self.listing())

    def read(self) -> tuple[bytes, str] | None:
        """Return the content and its version, or None if there is no such file."""
        with self._asking(*_ABSENT) as client:
            found = client.get_object(Bucket=self.bucket, Key=self.key)
            return found["Body"].read(), found["ETag"]
        return None

    def write(self, content: bytes) -> None:
        with self._asking() as client:
            client.put_object(Bucket=self.bucket, Key=self.key, Body=content)

    def write_over(self, version: str | None, content: bytes) -> str | None:
        """Write only over that version, or over nothing. Gives the new one, or None if refused."""
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        with self._asking(*_CONFLICTS) as client:
            written = client.put_object(Bucket=self.bucket, Key=self.key, Body=content, **condition)
            return str(written["ETag"])
        # A request that is sent again, after its answer was lost, is refused for its own write.
        found = self.read()
        return found[1] if found and found[0] == content else None

    def download(self, target: Path) -> None:
        with self._asking() as client, target.open("wb") as file:
            client.download_fileobj(self.bucket, self.key, file)

    def upload(self, source: Path) -> None:
        with self._asking() as client, source.open("rb") as file:
            client.upload_fileobj(file, self.bucket, self.key)

    def unlink(self) -> None:
        with self._asking(*_ABSENT) as client:
            client.delete_object(Bucket=self.bucket, Key=self.key)

    @contextmanager
    def _asking(self, *expected: str) -> Iterator[Any]:
        """Explain the client's errors. One with an `expected` code only ends the block."""
        client = _client(tuple(sorted(x for x in os.environ.items() if x[0].startswith("AWS_"))))
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield client
        except ClientError as error:
            # Only the code, since a server's message may repeat the request's credentials.
            if (code := error.response.get("Error", {}).get("Code")) not in expected:
                raise RaymergeError(f"{self}: the storage said {code}. {_remedy(code)}") from None
        except BotoCoreError as error:
            raise RaymergeError(f"{self}: {str(error).rstrip('.')}. {_remedy(None)}") from None


StoragePath = Path | S3Path


def is_uri(text: object) -> bool:
    return bool(_URI.fullmatch(str(text)))


def as_storage_path(given: str | os.PathLike[str] | S3Path) -> StoragePath:
    if not (match := _URI.fullmatch(str(given) if isinstance(given, S3Path) else os.fspath(given))):
        return Path(str(given)).expanduser()
    scheme, rest = (match[1] or match[3]).lower(), match[2] or match[4] or ""
    if scheme == "file":
        return Path(rest)
    if scheme != "s3":
        raise RaymergeError(f"{scheme}:// isn't read. Give a path, or s3://BUCKET/KEY.")
    bucket, *parts = rest.split("/")
    if not _BUCKET_NAME.fullmatch(bucket) or {".", ".."} & {bucket, *parts}:
        # Not repeated, since it may hold a secret.
        raise RaymergeError("Write s3://BUCKET/KEY, with any credentials in the environment.")
    return S3Path(bucket, "/".join(filter(None, parts)))


def _remedy(code: str | None) -> str:
    if code == "NoSuchBucket":
        return "Make the bucket, or correct its name."
    if code in ("XMinioStorageFull", "QuotaExceeded", "InsufficientStorage"):
        return "Free some of it, and run the command again."
    if code == "NotImplemented":
        return "Use storage that has conditional writes."
    return "Check AWS_ENDPOINT_URL and the credentials on every node, and run the command again."


@cache
def _client(_settings: tuple[tuple[str, str], ...]) -> Any:
    try:
        import boto3
        from botocore.config import Config
    except ImportError:
        raise RaymergeError(
            "s3:// needs boto3. Install raymerge with its `cluster` extra, on every node."
        ) from None
    config = Config(
        retries={"mode": "standard", "max_attempts": 4},
        connect_timeout=10,
        max_pool_connections=32,
        # Many S3-compatible servers refuse the checksums that boto3 would add.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.Session().client("s3", config=config)
