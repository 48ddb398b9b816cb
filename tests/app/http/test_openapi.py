import json
from pathlib import Path

from jsonschema import validate

from tests.support.serving import CHAT

STORED = json.loads((Path(__file__).parents[3] / "openapi/openapi.json").read_text())


def test_the_stored_spec_is_the_served_one(client):
    assert client.get("/openapi.json").json() == STORED, "run `make openapi`"


def test_replies_chunks_and_errors_fit_the_spec(client):
    def check(value, status, media_type):
        schema = STORED["paths"][CHAT]["post"]["responses"][status]["content"][media_type]["schema"]
        validate(value, schema | {"components": STORED["components"]})

    check(client.reply(logprobs=True), "200", "application/json")
    check(client.chat(n=0).json(), "4XX", "application/json")
    for chunk in client.chunks(logprobs=True, stream_options={"include_usage": True}):
        check(chunk, "200", "text/event-stream")
