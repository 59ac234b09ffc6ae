"""An Azurite server on loopback, with one container."""

import base64
import hmac
import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import formatdate
from functools import partial
from http.client import HTTPConnection

from benchmarks.cluster.nodes import LOOPBACK, free_port, wait_for
from benchmarks.cluster.s3_server import BUCKET
from raymerge.config.environment import environment

_ACCOUNT = "raymerge"


def has_azure_server() -> bool:
    return bool(shutil.which("azurite-blob"))


@contextmanager
def azure_server() -> Iterator[None]:
    """Run the server, and give this process the variables that lead to it."""
    port, key = free_port(), base64.b64encode(secrets.token_bytes(32)).decode()
    variables = {
        "AZURE_STORAGE_ENDPOINT": f"http://{LOOPBACK}:{port}/{_ACCOUNT}",
        "AZURE_STORAGE_ACCOUNT_NAME": _ACCOUNT,
        "AZURE_STORAGE_ACCOUNT_KEY": key,
        "no_proxy": ",".join(filter(None, [os.environ.get("no_proxy"), LOOPBACK])),
    }
    with tempfile.TemporaryDirectory() as folder, environment(variables):
        command = ["azurite-blob", "--silent", "--disableTelemetry", f"--location={folder}"]
        server = subprocess.Popen(
            [*command, "--skipApiVersionCheck", f"--blobHost={LOOPBACK}", f"--blobPort={port}"],
            env={"AZURITE_ACCOUNTS": f"{_ACCOUNT}:{key}", "PATH": os.environ["PATH"]},
            stdout=subprocess.DEVNULL,
        )
        try:
            wait_for(partial(_make_container, port, key), "The start of Azurite", 120)
            yield
        finally:
            server.kill()
            server.wait()


def _make_container(port: int, key: str) -> bool:
    """Make it by a signed request, since obstore makes no containers."""
    path = f"/{_ACCOUNT}/{BUCKET}"
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    lines = ["PUT", *[""] * 11, *map(":".join, headers.items()), f"/{_ACCOUNT}{path}"]
    signed = "\n".join([*lines, "restype:container"]).encode()
    signature = base64.b64encode(hmac.digest(base64.b64decode(key), signed, "sha256")).decode()
    headers["Authorization"] = f"SharedKey {_ACCOUNT}:{signature}"
    with suppress(ConnectionError):
        connection = HTTPConnection(LOOPBACK, port)
        connection.request("PUT", f"{path}?restype=container", headers=headers)
        return connection.getresponse().status == 201
    return False
