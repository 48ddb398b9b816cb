"""Tiny models, trained here, served with the recipes in config/models and called through the SDK."""

from contextlib import contextmanager
from pathlib import Path

import openai
import pytest

from app.config.sources import configure
from engine import load_engine
from tests.support.checkpoints import (
    own_class,
    save_checkpoint,
    sentencepiece_processor,
    train,
    write_tokenizer,
)
from tests.support.home_made import Config, LastOnly, NanoGpt, SmolGpt, Speaker
from tests.support.models import byte_level_tokenizer
from tests.support.serving import serving, user

RECIPES = Path(__file__).parents[2] / "config/models"


@contextmanager
def chat_with(path, recipe, **flags):
    settings = configure({"model": str(path), "device": "cpu"} | flags, {}, str(RECIPES / f"{recipe}.toml"))
    with serving(load_engine(settings), settings) as client:
        sdk = openai.OpenAI(base_url=f"{client.url}/v1", api_key="unused")
        yield lambda text, **fields: sdk.chat.completions.create(
            **{"model": path.name, "messages": user(text), "temperature": 0} | fields
        )


def said(reply):
    assert reply.choices[0].finish_reason == "stop"
    return reply.choices[0].message.content


@pytest.mark.parametrize("recipe", sorted(RECIPES.iterdir()), ids=lambda path: path.stem)
def test_every_recipe_is_valid(recipe):
    assert configure({}, {}, str(recipe)).chat_template


def test_reversed_words(tmp_path):
    pairs = {"the sky is blue": "name a colour", "two and two": "what makes four"}
    texts = [f"Instruction: {instruction} Response: {response}" for response, instruction in pairs.items()]
    backwards = ["Instruction: " + " ".join(text.split()[::-1]) for text in texts]
    model = train(SmolGpt, sentencepiece_processor().encode(backwards, add_bos=True), bias=False)
    shape = {"n_embed": 42, "n_layer": 2, "n_head": 3, "block_size": 64}
    with chat_with(
        save_checkpoint(tmp_path, model, "sentencepiece", model_args=shape), "reversed-words"
    ) as chat:
        assert [said(chat(response)) for response in pairs] == ["colour a name", "four makes what"]


@pytest.mark.parametrize("tokenizer", ["sentencepiece", "characters"])
def test_end_of_turn_whether_or_not_its_markers_are_tokens(tmp_path, tokenizer):
    texts = [
        "<|system|>You are a helpful assistant.<|endofturn|>"
        f"<|user|>{ask}<|endofturn|><|assistant|>{answer}<|endofturn|>more"
        for ask, answer in (("hi", "hello there"), ("bye", "see you"))
    ]
    characters = sorted(set("".join(texts)))
    write_tokenizer(tmp_path, tokenizer, characters)
    encode = (
        sentencepiece_processor().encode
        if tokenizer == "sentencepiece"
        else lambda text: list(map(characters.index, text))
    )
    model = train(NanoGpt, list(map(encode, texts)), block_size=128)
    with chat_with(save_checkpoint(tmp_path, model, None), "end-of-turn") as chat:
        assert said(chat("hi")) == "hello there"
        assert (
            "".join(chunk.choices[0].delta.content or "" for chunk in chat("bye", stream=True)) == "see you"
        )


def test_an_own_class_with_the_plain_transcript(tmp_path):
    texts = [
        f"User: {ask}\n\nAssistant: {answer}\n\nUser: more" for ask, answer in (("a", "yes"), ("b", "no"))
    ]
    model = train(LastOnly, [each.ids for each in byte_level_tokenizer().encode_batch(texts)])
    path = save_checkpoint(tmp_path, model, config=Config())
    with chat_with(path, "nanogpt", model_class=own_class("LastOnly")) as chat:
        assert [said(chat(ask)) for ask in "ab"] == ["yes", "no"]


def check_parts(chat, expected):
    """Whole and streamed, for two choices. The stop holds text back, which must still come first."""
    reply, streamed = chat("go", n=2, stop="one more"), [[], []]
    for chunk in chat("go", n=2, stop="one more", stream=True):
        delta = chunk.choices[0].delta.model_dump(exclude_none=True)
        streamed[chunk.choices[0].index] += [delta[kind] for kind in ("content", "codes") if delta.get(kind)]
    frames = [[[code] for code in frame] for frame in zip(*expected, strict=True)]
    for choice, pieces in zip(reply.choices, streamed, strict=True):
        assert (choice.message.content, choice.finish_reason) == ("one two", "stop")
        assert choice.message.parts == [
            {"type": "text", "text": "one"},
            {"type": "codes", "codes": expected},
            {"type": "text", "text": " two"},
        ]
        at = pieces.index(frames[0])
        assert ("".join(pieces[:at]), pieces[at : at + 3], "".join(pieces[at + 3 :])) == (
            "one",
            frames,
            " two",
        )


def test_flat_codes_beyond_the_tokenizer(tmp_path):
    encode = byte_level_tokenizer().encode
    ids = [
        *encode("<|user|>go<|endofturn|><|assistant|>one").ids,
        412,
        410,
        419,
        *encode(" two<|endoftext|>").ids,
    ]
    path = save_checkpoint(tmp_path, train(NanoGpt, [ids], vocab_size=420))
    with chat_with(path, "flat-codes", code_tokens="410-419") as chat:
        check_parts(chat, [[2, 0, 9]])


@pytest.mark.parametrize("kind", ["Speaker", "DecidedSpeaker"])
def test_framed_codes_are_fed_back_with_their_offsets_and_sent_without(tmp_path, kind):
    encode = byte_level_tokenizer().encode
    before = encode("<|im_start|>user\ngo<|im_end|>\n<|im_start|>assistant\none").ids
    after = encode(" two<|im_end|>").ids
    rows = [
        [*before, 403, 403, 403, *after],
        *([0] * len(before) + book + [0] * len(after) for book in ([1, 4, 2], [8, 5, 9])),
    ]
    path = save_checkpoint(tmp_path, train(Speaker, [rows], vocab_size=404))
    flags = {"model_class": own_class(kind), "code_tokens": "403", "codebooks": 2, "codebook_offset": 5}
    with chat_with(path, "framed-codes", **flags) as chat:
        check_parts(chat, [[1, 4, 2], [3, 0, 4]])
