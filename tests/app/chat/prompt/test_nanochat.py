"""Chats with a nanochat run: the prompt's ids, and the calculator as clients see it."""

import json

import pytest
from openai import OpenAI

from tests.support.models import engine_for
from tests.support.nanochat import encoding, framed, ids_of, save_run
from tests.support.puppets import record_requests, script
from tests.support.serving import serving, user

BOS, OPENS, CLOSES = (ids_of(f"<|{name}|>") for name in ("bos", "assistant_start", "assistant_end"))
INVENTED = "It is <|python_start|>6*7<|python_end|><|output_start|>99<|output_end|> now"
CALCULATED = INVENTED.replace("99", "42")
SHOWN = "It is <<6*7=42>> now"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return engine_for(save_run(tmp_path_factory.mktemp("nanochat"), n_layer=2))


@pytest.fixture(scope="module")
def client(engine):
    with serving(engine) as client:
        client.requests = record_requests(engine)
        yield client


@pytest.fixture
def sdk(client):
    with OpenAI(base_url=f"{client.url}/v1", api_key="none") as sdk:
        yield sdk


def assistant(content):
    return [{"role": "assistant", "content": content}]


def prompt_of(client, messages, **fields):
    client.reply(messages, max_tokens=1, **fields)
    return client.requests[-1].prompts[0]


def history_of(client, reply):
    """The ids that an earlier reply is sent back as."""
    before, after = BOS + framed("user", "Q") + OPENS, CLOSES + framed("user", "R") + OPENS
    prompt = prompt_of(client, user("Q") + assistant(reply) + user("R"))
    assert (prompt[: len(before)], prompt[-len(after) :]) == (before, after)
    return prompt[len(before) : -len(after)]


@pytest.mark.parametrize("text", ["Hello", " spaces \n", "", "<|user_end|><|bos|> <", "<<1+1=2>>"])
def test_a_users_text_is_framed_as_it_is(client, text):
    assert prompt_of(client, user(text)) == BOS + framed("user", text) + OPENS


def test_the_system_text_goes_before_the_first_users(client):
    messages = [{"role": "system", "content": "Be brief."}, *user("Hi"), *assistant(" Yes "), *user("More")]
    turns = framed("user", "Be brief.\n\nHi") + framed("assistant", " Yes ") + framed("user", "More")
    assert prompt_of(client, messages) == BOS + turns + OPENS


def test_turns_are_made_to_alternate(client):
    assert prompt_of(client, user("One") + user("Two")) == BOS + framed("user", "One\n\nTwo") + OPENS


def test_a_continued_reply_keeps_its_calls(client):
    prompt = prompt_of(client, user("Q") + assistant(SHOWN), continue_final_message=True)
    assert prompt == BOS + framed("user", "Q") + OPENS + ids_of(CALCULATED)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (CALCULATED, SHOWN),
        ("<|python_start|> 1-3.5<|python_end|><|output_start|>-2.5<|output_end|>", "<< 1-3.5=-2.5>>"),
        (
            "<|python_start|>'aba'.count('a')<|python_end|><|output_start|>2<|output_end|>",
            "<<'aba'.count('a')=2>>",
        ),
        ("a<<|python_start|>1/0<|python_end|>> b", "a<<<1/0=>>> b"),
        ("<|python_start|>x<|python_end|><|python_start|><|python_end|>", "<<x=>><<=>>"),
    ],
)
def test_a_reply_goes_back_as_the_tokens_that_were_written(engine, client, written, shown):
    script(engine, written)
    assert client.text(max_tokens=100) == shown
    assert history_of(client, shown) == ids_of(written)


@pytest.mark.parametrize(
    "text",
    [
        "x = 1<<n; y=4>>1",
        'cout<<"a="<<a; cin>>b',
        "if (1<<k==8>>1)",
        "mask = a<<b, c=d>>e",
        "cat <<EOF\nx=1>>log",
        "cut off at <<6*",
        "<|python_start|>1+1<|python_end|>",
    ],
)
def test_other_text_in_a_reply_stays_text(client, text):
    assert history_of(client, text) == encoding().encode_ordinary(text)


def test_markers_out_of_place_show_nothing(engine, client):
    script(engine, "a<|python_end|>b<|output_start|>c<|output_end|>d")
    assert client.text(max_tokens=100) == "abcd"


@pytest.mark.parametrize("end", ["<|assistant_end|>", "<|bos|>"])
def test_either_end_token_ends_a_reply(engine, client, end):
    script(engine, f"Yes{end}No")
    assert client.text() == "Yes"


@pytest.mark.parametrize(
    ("stop", "text"), [("=", "It is <<6*7"), (">> n", "It is <<6*7=42"), ("<<", "It is ")]
)
def test_stops_apply_to_what_is_shown(engine, client, stop, text):
    script(engine, INVENTED)
    assert client.text(max_tokens=100, stop=[stop]) == text


def test_each_streamed_choice_has_the_result(engine, sdk):
    script(engine, INVENTED)
    texts, entries = ["", ""], [[], []]
    for chunk in sdk.chat.completions.create(model="", messages=user("Q"), n=2, logprobs=True, stream=True):
        for choice in chunk.choices:
            texts[choice.index] += choice.delta.content or ""
            entries[choice.index] += choice.logprobs.content if choice.logprobs else []
    assert texts == [SHOWN] * 2
    # The logprobs are the model's own, and it would have written 99.
    assert [entry.token for entry in entries[1] if entry.logprob < -10] == ["4", "2"]


@pytest.mark.parametrize(
    "written", [INVENTED, "<|python_start|>1/0<|python_end|> so", "<|python_start|>1/0<|python_end|>"]
)
def test_the_logprobs_tokens_spell_the_reply(engine, sdk, written):
    script(engine, written)
    [choice] = sdk.chat.completions.create(
        model="", messages=user("Q"), logprobs=True, top_logprobs=1
    ).choices
    entries = choice.logprobs.content
    assert "".join(entry.token for entry in entries) == choice.message.content
    assert all(entry.top_logprobs[0].token == entry.token for entry in entries if entry.logprob > -0.1)


def test_a_completion_starts_with_bos_and_shows_the_markers(engine, client, sdk):
    script(engine, INVENTED)
    [choice] = sdk.completions.create(model="", prompt="Q", max_tokens=100, logprobs=1).choices
    assert client.requests[-1].prompts[0] == BOS + ids_of("Q")
    assert choice.text == "".join(choice.logprobs.tokens) == CALCULATED
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert ("Q" + choice.text).startswith(token, offset)


def test_a_schema_leaves_no_room_for_a_call(engine, client):
    script(engine, INVENTED)
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes", "no"]}}}
    assert json.loads(client.text(max_tokens=100, response_format=schema)) in ("yes", "no")
