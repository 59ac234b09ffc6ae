"""A hub that answers 429, played by a server on loopback."""

import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import pytest
from huggingface_hub import HfApi, constants

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.finder import Finder
from raymerge.storage.remote import hub_limit


@pytest.fixture
def hub(monkeypatch):
    class Limiting(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(server.statuses.pop(0) if server.statuses else 429)
            self.send_header("RateLimit", '"api";r=0;t=70')
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Limiting) as server:
        server.statuses, server.waits = [], []
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(time, "sleep", server.waits.append)
        monkeypatch.setattr(
            hub_limit, "time", Mock(wraps=time, monotonic=lambda: sum(server.waits))
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_limit_that_lasts_is_not_blamed_on_the_name(hub, tmp_path):
    with pytest.raises(RaymergeError, match=r"^the hub is limiting requests"):
        Finder(tmp_path).find("someone/model", None)
    assert 300 <= sum(hub.waits) < 360


def test_the_clients_own_waits_are_not_repeated(hub):
    with pytest.raises(hub_limit.HubLimitError):
        hub_limit.retrying_on_429(lambda: HfApi().list_repo_files("someone/model"))
    assert 300 <= sum(hub.waits) < 400


def test_a_limit_that_passes_is_waited_out(hub):
    hub.statuses = [429, 429, 404]
    with pytest.raises(Exception, match="404"):
        hub_limit.retrying_on_429(lambda: HfApi().dataset_info("someone/rows"))
    assert not hub.statuses
