"""What generated code can and cannot do. Each guard is tried on a file, port or process of ours."""

import socket
import subprocess
import sys

import pytest

from raymerge.tasks.scorers.sandbox import Sandbox

SANDBOX = Sandbox(seconds=5, memory_bytes=10**9)


def is_denied(statement):
    """It must fail for want of permission, and not for a slip in the test."""
    return SANDBOX.passes(
        f"import os, socket, subprocess\ntry:\n    {statement}\nexcept PermissionError:\n    pass\n"
        "else:\n    raise SystemExit"
    )


@pytest.mark.parametrize(
    "program",
    [
        "import decimal, hashlib, random, re; print(random.random(), 'x' * 10**6)",
        "import numpy; assert numpy.ones(3) @ numpy.ones(3) == 3",
        "import threading; t = threading.Thread(target=print); t.start(); t.join()",
        "import dataclasses\n@dataclasses.dataclass\nclass A:\n    x: 'int'",
        "if __name__ == '__main__':\n    input()",
    ],
)
def test_ordinary_programs_pass(program):
    assert SANDBOX.passes(program)


@pytest.mark.parametrize(
    "program", ["assert False", "raise SystemExit(0)", "import os; os._exit(0)"]
)
def test_a_program_must_reach_its_end(program):
    assert not SANDBOX.passes(program)


@pytest.mark.parametrize("program", ["while True: pass", "import time; time.sleep(600)"])
def test_time_is_limited(program):
    assert not Sandbox(1, 10**9).passes(program)


def test_memory_is_limited():
    assert SANDBOX.passes("bytearray(10**8)")
    assert not SANDBOX.passes("bytearray(2 * 10**9)")


def test_no_file_can_be_changed(tmp_path):
    kept, new = tmp_path / "kept", tmp_path / "new"
    kept.write_text("before")
    for statement in (
        f"open('{new}', 'w')",
        f"open('{kept}', 'a')",
        f"os.remove('{kept}')",
        f"os.rename('{kept}', '{new}')",
        f"os.truncate('{kept}', 0)",
        f"os.chmod('{kept}', 0)",
        f"os.mkdir('{new}')",
    ):
        assert is_denied(statement), statement
    assert (list(tmp_path.iterdir()), kept.read_text()) == ([kept], "before")
    # The docs warn of this.
    assert not is_denied(f"open('{kept}').read()")


def test_no_connection_can_be_made():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        assert is_denied(f"socket.socket().connect({server.getsockname()})")
        with pytest.raises(BlockingIOError):
            server.accept()


def test_no_process_can_be_started_or_signalled():
    assert is_denied("os.fork()")
    assert is_denied("subprocess.run(['true'])")
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as found:
        assert is_denied(f"os.kill({found.pid}, 9)")
        found.communicate(b"\n")
    assert found.returncode == 0


def test_the_environment_is_not_passed_on(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert SANDBOX.passes("import os; assert 'HF_TOKEN' not in os.environ")
