"""The commands that start a server of their own leave another server's history whole."""

import subprocess
import sys
import time

import pytest

from tests.support.batches import request
from tests.support.history import respond, sdk_for
from tests.support.models import engine_for
from tests.support.serving import serving


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["chat"], "hi"),
        (["batch", "-", "-"], request("a", url="/v1/responses", input="hi", max_output_tokens=16)),
    ],
    ids=["chat", "batch"],
)
def test_history_that_is_kept_for_ever_outlives_them(tiny, tmp_path, monkeypatch, arguments, text):
    def keeping_for_ever():
        return serving(engine_for(tiny), data_dir=str(tmp_path), retention_days=0)

    now = time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now() - 400 * 86400)
        with keeping_for_ever() as client:
            sdk = sdk_for(client)
            paths = [f"responses/{respond(sdk, 'Hi').id}", f"conversations/{sdk.conversations.create().id}"]
            stored = [client.get(f"/v1/{path}").raise_for_status().json() for path in paths]

    monkeypatch.setenv("RUSHLIGHT_DATA_DIR", str(tmp_path))
    line = [sys.executable, "-m", "app", *arguments, "--model", tiny, "--max-tokens", "4"]
    ended = subprocess.run(line, input=text.encode(), capture_output=True, check=True)
    assert arguments == ["chat"] or b"1 succeeded" in ended.stderr
    with keeping_for_ever() as client:
        assert [client.get(f"/v1/{path}").json() for path in paths] == stored
