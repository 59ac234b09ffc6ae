"""Asking an OpenAI-compatible server, with a bounded number of retries."""

import os
from collections.abc import Mapping, Sequence

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from raymerge.config.scorers import Endpoint
from raymerge.tasks.scorers.scorer import JudgeError

#: About half a minute of waiting in all, or what the server asks for up to a minute each time.
RETRY = Retry(
    total=5, backoff_factor=1, allowed_methods=None, raise_on_status=False, retry_after_max=60,
    status_forcelist=(408, 429, 500, 502, 503, 504),
)  # fmt: skip


def complete(endpoint: Endpoint, messages: Sequence[Mapping[str, str]]) -> str:
    """Return the server's reply, or none if it refuses this one request as too long or unsafe."""
    key = os.environ.get(endpoint.api_key_env, "").strip()
    url = f"{endpoint.url.rstrip('/').removesuffix('/chat/completions')}/chat/completions"
    asked: dict[str, object] = {"model": endpoint.model, "messages": messages}
    try:
        with requests.Session() as session:
            session.mount(url, HTTPAdapter(max_retries=RETRY))
            session.headers.update({"Authorization": f"Bearer {key}"} if key else {})
            # Some reasoning models take no temperature but their own.
            for options in ({"temperature": 0}, {}):
                response = session.post(
                    url, json=asked | options, timeout=endpoint.timeout, allow_redirects=False
                )
                if response.status_code != 400 or "temperature" not in response.text:
                    break
        if response.status_code == 200:
            return str(response.json()["choices"][0]["message"].get("content") or "")
        if response.status_code in (400, 413):
            return ""
        reason = f"{response.status_code} {' '.join(response.text.split())}"
    except requests.RequestException as error:
        reason = type(error).__name__
    except (LookupError, TypeError, AttributeError):
        reason = "its answer isn't a chat completion"
    raise JudgeError(
        f"the judge at {endpoint.url} failed ({reason.replace(key, '…') if key else reason:.200}). "
        f"Check `url`, `model` and ${endpoint.api_key_env}. The same command then goes on."
    )
