"""Tokenizers with added tokens beyond the embedding, as Gemma 3 1B's is."""

import json
import shutil

import pytest

from engine import LoadError
from tests.support.checkpoints import sentencepiece_model
from tests.support.models import VOCABULARY, engine_for
from tests.support.serving import serving

BEYOND = "<image_soft_token>"


@pytest.fixture(params=["added", "among the pieces", "declared", "sentencepiece"])
def folder(request, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "copy")
    described = json.loads((folder / "tokenizer.json").read_text())
    if request.param in ("added", "among the pieces"):
        described["added_tokens"].append(described["added_tokens"][0] | {"id": VOCABULARY, "content": BEYOND})
    else:
        (folder / "added_tokens.json").write_text(json.dumps({BEYOND: VOCABULARY}))
    if request.param == "among the pieces":
        described["model"]["vocab"][BEYOND] = VOCABULARY
    (folder / "tokenizer.json").write_text(json.dumps(described))
    if request.param == "sentencepiece":
        (folder / "tokenizer.json").unlink()
        (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    return folder


def test_a_token_with_no_embedding_is_plain_text(folder):
    engine = engine_for(folder)
    tokenizer = engine.model.tokenizer
    assert engine.model.vocab_size == VOCABULARY
    assert b"".join(tokenizer.prompt_bytes(tokenizer.encode(BEYOND))) == BEYOND.encode()
    assert BEYOND in engine.model.notices[0]
    with serving(engine) as client:
        assert client.chat(BEYOND, response_format={"type": "json_object"}).status_code == 200
        assert client.post("/v1/completions", json={"prompt": BEYOND, "max_tokens": 2}).status_code == 200
        assert client.post("/v1/completions", json={"prompt": [VOCABULARY]}).status_code == 400
        assert client.chat(logit_bias={VOCABULARY: 100}).status_code == 400


def test_an_end_token_with_no_embedding_ends_nothing(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, VOCABULARY]}))
    with serving(engine_for(folder)) as client:
        assert client.chat(ignore_eos=True).status_code == 200
        assert client.chat(response_format={"type": "json_object"}).status_code == 200


def test_a_bos_with_no_embedding_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "copy")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<foreign>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(LoadError, match="404 tokens, but the model only 403"):
        engine_for(folder)
