"""Other people's programs, run on loopback."""

import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.serving import Client, eventually


def need(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as link:
        return link.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def listening(line, port):
    with (
        subprocess.Popen(line, stderr=subprocess.DEVNULL) as process,
        Client(f"http://127.0.0.1:{port}") as client,
    ):
        try:
            eventually(lambda: is_listening(port))
            yield client
        finally:
            process.terminate()
