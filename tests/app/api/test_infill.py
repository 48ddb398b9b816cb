import json

import pytest
import tokenizers

from app.api.completions.infill import Infill
from tests.support.models import (
    CHATML,
    VOCABULARY,
    byte_level_tokenizer,
    engine_for,
    metaspace_tokenizer,
    random_model,
    save_model,
)
from tests.support.puppets import last_prompt, record_requests, script
from tests.support.serving import command, serving

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
DEEPSEEK = ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", "<|EOT|>"]


def engine_with(folder, tokenizer):
    return engine_for(save_model(folder, random_model(vocab_size=VOCABULARY + 4), CHATML, tokenizer))


def with_markers(markers, special=False):
    tokenizer = byte_level_tokenizer()
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(markers)
    return tokenizer


def complete(client, **fields):
    return client.post("/v1/completions", json={"prompt": "a(", "suffix": ")", "temperature": 0} | fields)


@pytest.mark.parametrize(
    ("markers", "special", "layout"),
    [
        (QWEN, False, "{0}a({1}){2}"),
        (["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>"], True, "{0}a({1}){2}"),
        (DEEPSEEK, True, "{0}a({1}){2}"),
        (["[PREFIX]", "[SUFFIX]", "[MIDDLE]", "</s>"], True, "{1}){0}a("),
    ],
)
def test_each_family_gets_its_order_and_its_end_tokens(tmp_path, markers, special, layout):
    engine = engine_with(tmp_path, with_markers(markers, special))
    requests = record_requests(engine)
    with serving(engine) as client:
        for end in (markers[3], "<|endoftext|>"):
            script(engine, f"b, c{end}more")
            [choice] = complete(client).json()["choices"]
            assert (choice["text"], choice["finish_reason"]) == ("b, c", "stop")
        assert last_prompt(engine, requests) == layout.format(*markers)

        typed = "".join(markers) + "<|im_end|>"
        complete(client, prompt=typed, suffix=typed).raise_for_status()
        added = set(engine.model.tokenizer.added.values())
        assert sum(token in added for token in requests[-1].prompts[0]) == layout.count("{")
        assert last_prompt(engine, requests).count(typed) == 2


def test_codellamas_markers_are_ordinary_pieces_and_only_its_prefix_is_padded(tmp_path):
    described = json.loads(metaspace_tokenizer().to_str())
    vocabulary, merges = described["model"]["vocab"], described["model"]["merges"]
    for marker in ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"):
        for end in range(1, len(marker)):
            vocabulary.setdefault(marker[end], len(vocabulary))
            vocabulary.setdefault(marker[: end + 1], len(vocabulary))
            merges.append([marker[:end], marker[end]])
    with engine_with(tmp_path, tokenizers.Tokenizer.from_str(json.dumps(described))) as engine:
        infill = Infill(engine.model, "b <MID>")
        tokens, _ = infill.prompt("a <SUF>", None)
        assert (
            b"".join(map(engine.model.tokenizer.token_bytes, tokens)) == b" <PRE> a <SUF> <SUF>b <MID> <MID>"
        )
    assert sum(token in infill.end_tokens for token in tokens) == 3
    assert vocabulary["▁<EOT>"] in infill.end_tokens


def test_what_cannot_go_with_a_suffix_is_refused(tmp_path, client):
    assert "no fill-in-the-middle tokens" in complete(client).json()["error"]["message"]
    with serving(engine_with(tmp_path, with_markers(QWEN))) as coder:
        assert complete(coder, prompt="").status_code == 200
        assert "'echo'" in complete(coder, echo=True).json()["error"]["message"]
        assert "token ids" in complete(coder, prompt=[5, 6]).json()["error"]["message"]
        for length in (1100, 1_000_000):
            assert complete(coder, suffix="~" * length).json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("before", "after", "kept"), [(50_000, 50_000, (750, 250)), (9, 2000, (10, 990)), (2000, 9, (990, 10))]
)
def test_truncation_keeps_what_is_nearest_to_the_gap(tmp_path, before, after, kept):
    engine = engine_with(tmp_path, with_markers(QWEN))
    requests = record_requests(engine)
    with serving(engine, overflow="truncate") as client:
        response = complete(client, prompt="~" * before + "(", suffix=")" + "^" * after, max_tokens=21)
    prefix, suffix = "~" * (kept[0] - 1) + "(", ")" + "^" * (kept[1] - 1)
    assert last_prompt(engine, requests) == f"{QWEN[0]}{prefix}{QWEN[1]}{suffix}{QWEN[2]}"
    assert int(response.headers["x-dropped-prompt-tokens"]) == before + after + 2 - sum(kept)


@pytest.mark.slow
def test_the_real_granite_fills_a_gap_with_a_name_that_only_the_suffix_has():
    suffix = "(n):\n    return n * factorial(n - 1) if n else 1\n"
    with command("ibm-granite/granite-4.0-350m", "--precision", "int8") as client:
        [choice] = complete(client, prompt="def", suffix=suffix).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" factorial", "stop")
