import os
import socket
import subprocess
import sys

import pytest

from tests.support.models import REAL_MODEL
from tests.support.serving import command


def failure(*arguments):
    ended = subprocess.run([sys.executable, "-m", "app", "serve", *arguments], capture_output=True, text=True)
    assert ended.returncode == 1
    [line] = ended.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["./nothing", "--port", "0"], "no file or folder ./nothing"), (["--max-bacth", "1"], "--max-batch")],
)
def test_a_mistake_gives_one_line(arguments, cause):
    assert cause in failure(*arguments)


def test_a_port_in_use_gives_one_line(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in failure(tiny, "--port", str(taken.getsockname()[1]))


def test_the_banners_curl_line_works(real):
    assert REAL_MODEL in real.banner
    assert "int8 (native" in real.banner
    line = real.banner[real.banner.index("curl") :]
    assert b"chat.completion" in subprocess.run(line, shell=True, capture_output=True).stdout


def test_a_downloaded_model_starts_without_the_hub(real):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        with command(REAL_MODEL, env=environment) as client:
            assert client.text()
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()


@pytest.mark.parametrize(("module", "slow"), [("app.cli", "torch"), ("app.process.server", "transformers")])
def test_what_is_slow_to_import_waits_until_it_is_needed(module, slow):
    check = f"import sys, {module}; sys.exit({slow!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
