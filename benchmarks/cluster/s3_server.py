"""A MinIO server on loopback, with one bucket."""

import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from benchmarks.cluster.nodes import LOOPBACK, free_port, wait_for
from raymerge.config.environment import environment

BUCKET = "runs"


def has_s3_server() -> bool:
    return bool(shutil.which("minio"))


@contextmanager
def s3_server() -> Iterator[dict[str, str]]:
    """Yields the variables that lead to it. This process has them meanwhile."""
    address, secret = f"{LOOPBACK}:{free_port()}", secrets.token_hex(20)
    variables = {
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_ACCESS_KEY_ID": "raymerge",
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": ",".join(filter(None, [os.environ.get("no_proxy"), LOOPBACK])),
    }
    settings = {"MINIO_ROOT_USER": "raymerge", "MINIO_ROOT_PASSWORD": secret}
    # It would ask its makers for updates, and open a second port for its console.
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "PATH": os.environ["PATH"]}
    with tempfile.TemporaryDirectory() as folder, environment(variables):
        command = ["minio", "server", "--quiet", f"--address={address}", str(Path(folder, "data"))]
        server = subprocess.Popen(
            command, env=settings | {"HOME": folder}, stderr=subprocess.DEVNULL
        )
        try:
            wait_for(_make_bucket, "The start of MinIO", 120)
            yield variables
        finally:
            server.kill()
            server.wait()


def _make_bucket() -> bool:
    with suppress(BotoCoreError, ClientError):
        client = boto3.Session().client("s3", config=Config(retries={"total_max_attempts": 1}))
        return bool(client.create_bucket(Bucket=BUCKET))
    return False
