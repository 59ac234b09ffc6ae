"""A client for each cloud's storage, with the settings and credentials of the environment."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

from raymerge.errors import RaymergeError

_RETRIES: Any = {"max_retries": 5, "retry_timeout": timedelta(minutes=3)}


@dataclass(frozen=True)
class Cloud:
    connect: Callable[[str], Any]
    #: What the names of its variables begin with, and what to check when it refuses.
    prefix: str
    settings: str


def client_for(scheme: str, bucket: str) -> Any:
    prefix = CLOUDS[scheme].prefix
    return _client(scheme, bucket, frozenset(x for x in os.environ.items() if prefix in x[0]))


@cache
def _client(scheme: str, bucket: str, _settings: object) -> Any:
    try:
        return CLOUDS[scheme].connect(bucket)
    except ImportError as error:
        raise RaymergeError(
            f"{scheme}:// needs {error.name}. Install raymerge with its `cluster` extra, on every "
            "node."
        ) from None


def _options(endpoint: str | None, **more: Any) -> dict[str, Any]:
    # By default a whole request may take 30 s, which a slow link would pass.
    limits = {"timeout": "1h", "read_timeout": "120s", "connect_timeout": "10s"}
    is_plain = (endpoint or "").startswith("http:")
    return {"client_options": limits | {"allow_http": is_plain} | more, "retry_config": _RETRIES}


def _amazon(bucket: str) -> Any:
    """Take the settings from boto3, since obstore reads no profile and finds no bucket's region."""
    import boto3
    from botocore.exceptions import ClientError
    from obstore.auth.boto3 import Boto3CredentialProvider
    from obstore.store import S3Store

    session = boto3.Session()
    client = session.client("s3")
    endpoint, region = client.meta.endpoint_url, client.meta.region_name
    # Temporary credentials may have only ten minutes left when boto3 gives them.
    credentials = Boto3CredentialProvider(session, ttl=timedelta(minutes=9))
    if endpoint.endswith((".amazonaws.com", ".amazonaws.com.cn")):
        try:
            answer = client.head_bucket(Bucket=bucket)
        except ClientError as refusal:
            answer = refusal.response
        region = answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region", region)
        endpoint = session.client("s3", region_name=region).meta.endpoint_url
    bundle = session._session.get_config_variable("ca_bundle")
    trusted = {"root_certificate": Path(bundle).read_bytes()} if bundle else {}
    return S3Store(
        bucket,
        endpoint=endpoint,
        region=region,
        credential_provider=credentials,
        **_options(endpoint, **trusted),
    )


def _google(bucket: str) -> Any:
    from obstore.store import GCSStore

    return GCSStore(bucket, **_options(os.environ.get("GOOGLE_BASE_URL")))


def _azure(container: str) -> Any:
    from obstore.store import AzureStore

    return AzureStore(container, **_options(os.environ.get("AZURE_STORAGE_ENDPOINT")))


CLOUDS = {
    "s3": Cloud(_amazon, "AWS_", "AWS_ENDPOINT_URL and the credentials"),
    "gs": Cloud(_google, "GOOGLE_", "the credentials, such as GOOGLE_APPLICATION_CREDENTIALS,"),
    "az": Cloud(_azure, "AZURE_", "AZURE_STORAGE_ACCOUNT_NAME and the credentials"),
}
