import random

import numpy
import openai
import pytest
from langchain_openai import OpenAIEmbeddings
from numpy.testing import assert_allclose
from sentence_transformers import SentenceTransformer
from tokenizers.processors import TemplateProcessing

from tests.support.encoders import TEXTS, save_embedder
from tests.support.models import PROSE, byte_level_tokenizer, metaspace_tokenizer, random_model, save_model
from tests.support.serving import serving_models

SHORT = TEXTS[:5]


@pytest.fixture(scope="module")
def oracle(embedder):
    return SentenceTransformer(str(embedder), device="cpu")


@pytest.fixture
def create(server):
    sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    return lambda given, **fields: sdk.embeddings.create(input=given, **{"model": "embedder"} | fields)


def values(reply):
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return numpy.array([each.embedding for each in reply.data])


def test_texts_and_token_ids_as_floats_and_as_base64(create, oracle):
    ids = oracle.tokenizer(SHORT).input_ids
    for given in (SHORT, ids):
        for fields in ({}, {"encoding_format": "float"}):
            reply = create(given, **fields)
            assert_allclose(values(reply), oracle.encode(SHORT), atol=1e-5)
            assert (reply.model, reply.usage.prompt_tokens) == ("embedder", sum(map(len, ids)))
    for one in (SHORT[1], ids[1]):
        assert_allclose(values(create(one)), oracle.encode(SHORT[1:2]), atol=1e-5)


def test_fewer_dimensions_are_normalised_again(create, oracle):
    expected = oracle.encode(SHORT, truncate_dim=10, normalize_embeddings=True)
    assert_allclose(values(create(SHORT, dimensions=10)), expected, atol=1e-5)


@pytest.mark.parametrize(
    "asking", [{"truncate_prompt_tokens": -1}, {"truncate": True, "truncation_direction": "Right"}]
)
def test_a_long_input_is_cut_as_sentence_transformers_cuts_it(create, oracle, asking):
    long = PROSE[:2000]
    reply = create([long, long * 2000, oracle.tokenizer(long).input_ids], extra_body=asking)
    assert_allclose(values(reply), oracle.encode([long] * 3), atol=1e-5)
    assert reply.usage.prompt_tokens == 3 * 64


def test_nothing_is_lost_after_a_huge_run_of_spaces(create):
    assert values(create(["a" + " " * 5_000_000 + "b"])).tolist() == values(create(["a b"])).tolist()


def test_the_window_is_used_to_its_last_token(create):
    assert create("a " * 62).usage.prompt_tokens == 64
    assert create("a " * 62, extra_body={"truncate_prompt_tokens": 10}).usage.prompt_tokens == 10
    with pytest.raises(
        openai.BadRequestError, match=r"Input 1 is too long: at least 65 tokens.* is 64 tokens"
    ):
        create(["a", "a " * 63])


def test_the_server_may_cut_by_default(embedder):
    with serving_models(embedder, overflow="truncate") as client:
        asked = [{"input": PROSE[:2000], **more} for more in ({}, {"truncate": False})]
        assert [client.post("/v1/embeddings", json=body).status_code for body in asked] == [200, 400]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": None}, "input", "not valid"),
        ({"input": []}, "input", "length >= 1"),
        ({"input": ["a", ""]}, "input", "Input 1 is empty"),
        ({"input": [[]]}, "input", "Input 0 is empty"),
        ({"input": ["a", 5]}, "input", "mixes"),
        ({"input": ["a"] * 2049}, "input", "at most 2048"),
        ({"input": [-1]}, "input", "from 0 to"),
        ({"input": [[15339, 1917] * 100]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [[20, 30]]}, "input", "must start with [2] and end with [3]"),
        ({"input": [2, 20, 30]}, "input", "check_embedding_ctx_length=False"),
        ({"input": ["a", [2, 20, 3], [20, 3]]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [20] * 100, "truncate": True}, "input", "check_embedding_ctx_length=False"),
        ({"dimensions": 67}, "dimensions", "at most 66"),
        ({"dimensions": 0}, "dimensions", ">= 1"),
        ({"encoding_format": "int8"}, "encoding_format", "int8"),
        ({"add_special_tokens": False}, "add_special_tokens", "Leave it out"),
        ({"truncate": True, "truncation_direction": "Left"}, "truncation_direction", "Leave it out"),
        ({"truncate_prompt_tokens": 1}, "input", "too long"),
        ({"model": "tiny"}, "model", "Use 'embedder'"),
        ({"model": "reranker"}, "model", "it serves /v1/rerank"),
    ],
)
def test_a_bad_request_is_named(server, fields, param, words):
    refused = server.post("/v1/embeddings", json={"input": "a"} | fields)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, param)
    assert words in refused.json()["error"]["message"]


@pytest.mark.parametrize("frame", ["$A", "$A <|endoftext|>", "<|endoftext|> $A"])
@pytest.mark.parametrize("new_tokenizer", [byte_level_tokenizer, metaspace_tokenizer])
def test_a_model_with_less_framing_takes_its_own_ids_and_no_others(tmp_path, new_tokenizer, frame):
    tokenizer = new_tokenizer()
    tokenizer.post_processor = TemplateProcessing(frame, special_tokens=[("<|endoftext|>", 0)])
    body = save_model(tmp_path / "body", random_model().base_model, template=None, tokenizer=tokenizer)
    with serving_models(save_embedder(tmp_path / "embedder", body), overflow="truncate") as client:

        def embed(given):
            return client.post("/v1/embeddings", json={"input": given})

        texts = [*TEXTS, "東京" * 200]
        own = [tokenizer.encode(text).ids for text in texts]
        assert embed(own).json()["data"] == embed(texts).json()["data"]

        # These are within the vocabulary, and have the marker by chance.
        jumble = random.Random(0).choices(range(3, 290), k=300)
        for foreign in (jumble[:20], jumble):
            framed = [token for part in frame.split() for token in (foreign if part == "$A" else [0])]
            assert "check_embedding_ctx_length=False" in embed([own[0], framed]).json()["error"]["message"]


def test_langchain_with_the_setting_that_the_error_names(server, oracle):
    access = {"base_url": f"{server.url}/v1", "api_key": "unused"}
    embeddings = OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False, **access)
    assert_allclose(embeddings.embed_documents(SHORT), oracle.encode(SHORT), atol=1e-5)


def test_it_is_counted_under_its_own_model(server, create):
    def counts():
        completed = server.metric("requests_total", model="embedder", outcome="completed")
        return numpy.array([completed, server.metric("prompt_tokens_total", model="embedder")])

    before = counts()
    tokens = create(SHORT * 30).usage.prompt_tokens
    assert (counts() - before).tolist() == [1, tokens]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/responses", {"input": "a"}),
        ("/v1/responses/input_tokens", {"input": "a"}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "a"}]}),
        ("/tokenize", {"messages": [{"role": "user", "content": "a"}]}),
    ],
)
def test_an_embedder_cannot_be_asked_to_generate(server, path, body):
    refused = server.post(path, json=body | {"model": "embedder"})
    assert refused.status_code == 400
    assert "Use 'tiny'" in refused.json()["error"]["message"]
