import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import httpx
import openai
import pytest

from app.errors import StartupError
from app.history import database
from tests.support.models import engine_for
from tests.support.serving import command, eventually, serving, user


def sdk_for(client, key="a"):
    return openai.OpenAI(base_url=f"{client.url}/v1", api_key=key, max_retries=0)


def respond(sdk, text, **fields):
    return sdk.responses.create(model="tiny", input=text, max_output_tokens=3, temperature=0, **fields)


@pytest.fixture
def client(tiny, tmp_path):
    with serving(engine_for(tiny), data_dir=str(tmp_path / "data"), api_key=("a", "b")) as client:
        client.headers["authorization"], client.file = "Bearer a", tmp_path / "data" / database.FILE_NAME
        yield client


def test_nothing_is_written_until_something_is_stored_and_then_privately(client):
    sdk = sdk_for(client)
    client.reply(store=True)
    assert client.get(f"/v1/responses/{respond(sdk, 'Hi', store=False).id}").status_code == 404
    assert not client.file.parent.exists()
    respond(sdk, "Hi")
    assert [path.stat().st_mode & 0o777 for path in (client.file.parent, client.file)] == [0o700, 0o600]


def test_what_is_deleted_leaves_the_file_and_the_turns_after_it(client):
    sdk = sdk_for(client)
    first = respond(sdk, "one")
    second = respond(sdk, "a secret'); DROP TABLE items; --", previous_response_id=first.id)
    third = respond(sdk, "three", previous_response_id=second.id)
    conversation = sdk.conversations.create(items=user("a secret"))
    sdk.responses.delete(second.id)
    assert sdk.conversations.delete(conversation.id).deleted
    assert b"secret" not in client.file.read_bytes()
    sent = respond(sdk, [*user("one"), *first.output, *user("three"), *third.output, *user("four")])
    assert respond(sdk, "four", previous_response_id=third.id).usage.input_tokens == sent.usage.input_tokens


def test_one_key_cannot_reach_anothers_data(client):
    sdk = sdk_for(client)
    conversation = sdk.conversations.create(metadata={"a": "b"})
    response = respond(sdk, "Hi", conversation=conversation.id)
    item, other = response.output[0].id, sdk_for(client, "b")
    for attempt in (
        lambda: other.responses.retrieve(response.id),
        lambda: other.responses.delete(response.id),
        lambda: respond(other, "Hi", previous_response_id=response.id),
        lambda: respond(other, "Hi", conversation=conversation.id),
        lambda: respond(other, [{"type": "item_reference", "id": item}]),
        lambda: other.conversations.retrieve(conversation.id),
        lambda: other.conversations.delete(conversation.id),
        lambda: other.conversations.items.list(conversation.id),
        lambda: other.conversations.items.create(conversation.id, items=user("Hi")),
        lambda: other.conversations.items.delete(item, conversation_id=conversation.id),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt()
    assert sdk.responses.retrieve(response.id) == response
    assert sdk.conversations.items.delete(item, conversation_id=conversation.id) == conversation


def test_requests_at_once_add_whole_turns_and_items_come_in_pages(client):
    sdk = sdk_for(client)
    conversation = sdk.conversations.create().id
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda n: respond(sdk, str(n), conversation=conversation), range(16)))
    items = list(sdk.conversations.items.list(conversation, order="asc", limit=5))
    turns = {asked.content[0].text: answer.id for asked, answer in zip(items[::2], items[1::2], strict=True)}
    assert turns == {str(n): response.output[0].id for n, response in enumerate(responses)}
    assert list(sdk.conversations.items.list(conversation, limit=7)) == items[::-1]
    assert client.get(f"/v1/conversations/{conversation}/items?limit=0").json()["error"]["param"] == "limit"


def test_retention_counts_from_the_last_turn(client, monkeypatch):
    sdk, now = sdk_for(client), time.time
    unused, first, conversation = respond(sdk, "a"), respond(sdk, "b"), sdk.conversations.create()
    monkeypatch.setattr(time, "time", lambda: now() + 20 * 86400)
    respond(sdk, "c", previous_response_id=first.id)
    monkeypatch.setattr(time, "time", lambda: now() + 40 * 86400)
    paths = (f"responses/{unused.id}", f"conversations/{conversation.id}", f"responses/{first.id}")
    assert [client.get(f"/v1/{path}").status_code for path in paths] == [404, 404, 200]


@pytest.mark.slow
def test_what_was_acknowledged_survives_a_kill_in_mid_write(tiny, tmp_path):
    acknowledged = []

    def keep_asking(sdk, conversation):
        with suppress(openai.APIConnectionError, httpx.TransportError):
            for _ in range(2000):
                acknowledged.append(respond(sdk, "Hi", conversation=conversation, truncation="auto"))

    with command(tiny, "--data-dir", tmp_path) as killed, ThreadPoolExecutor(6) as pool:
        sdk = sdk_for(killed)
        conversation = sdk.conversations.create().id
        asking = [pool.submit(keep_asking, sdk, conversation) for _ in range(6)]
        eventually(lambda: len(acknowledged) > 30 and any(tmp_path.glob("*-journal")))
        killed.process.kill()
        assert not any(each.result() for each in asking)
    with serving(engine_for(tiny), data_dir=str(tmp_path)) as client:
        sdk = sdk_for(client)
        assert [sdk.responses.retrieve(each.id) for each in acknowledged] == acknowledged
        items = list(sdk.conversations.items.list(conversation, order="asc", limit=100))
    assert [item.role for item in items] == ["user", "assistant"] * (len(items) // 2)
    assert {each.output[0].id for each in acknowledged} <= {item.id for item in items}


def test_a_file_of_format_1_opens_whole_through_any_later_migrations(tiny, tmp_path, monkeypatch):
    with closing(sqlite3.connect(tmp_path / database.FILE_NAME)) as old:
        old.executescript((Path(__file__).parent / "format_1.sql").read_text())
    monkeypatch.setattr(database, "MIGRATIONS", [*database.MIGRATIONS, "CREATE TABLE later (a)"])
    with serving(engine_for(tiny), data_dir=str(tmp_path), retention_days=0) as client:
        sdk = sdk_for(client)
        kinds = [item.type for item in sdk.conversations.items.list("conv_1", order="asc")]
        assert kinds == ["message", "reasoning", "function_call", "function_call_output", "message"]
        assert sdk.responses.retrieve("resp_1").output_text == "Rain"
        assert respond(sdk, "Hi", previous_response_id="resp_1").usage.input_tokens > 100

    monkeypatch.undo()
    with (
        pytest.raises(StartupError, match="later release"),
        serving(engine_for(tiny), data_dir=str(tmp_path)),
    ):
        pass


def test_a_folder_that_cannot_be_written_fails_only_what_stores(tiny):
    with serving(engine_for(tiny), data_dir=str(tiny / "config.json" / "data")) as client:
        assert client.post("/v1/responses", json={"input": "Hi"}).json()["error"]["code"] == "storage_failed"
        assert respond(sdk_for(client), "Hi", store=False).output
