import cohere
import pytest
from sentence_transformers import CrossEncoder

from tests.support.encoders import TEXTS
from tests.support.models import PROSE

QUERY = "what is the value?"
DOCUMENTS = [*TEXTS[:5], "the value"]


@pytest.fixture(scope="module")
def expected(reranker):
    ranked = CrossEncoder(str(reranker)).rank(QUERY, DOCUMENTS)
    return [(each["corpus_id"], pytest.approx(float(each["score"]), abs=1e-5)) for each in ranked]


def rerank(server, path="/v1/rerank", **fields):
    return server.post(path, json={"query": QUERY, "documents": DOCUMENTS} | fields)


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank"])
def test_the_shape_of_vllm_and_jina(server, expected, path):
    reply = rerank(server, path, documents=[{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]], top_n=4).json()
    assert [(each["index"], each["relevance_score"]) for each in reply["results"]] == expected[:4]
    assert all(each["document"] == {"text": DOCUMENTS[each["index"]]} for each in reply["results"])
    assert (reply["model"], reply["usage"]["total_tokens"] > 50) == ("reranker", True)
    assert "document" not in rerank(server, return_documents=False).json()["results"][0]


@pytest.mark.parametrize("client_class", [cohere.Client, cohere.ClientV2])
def test_coheres_clients(server, expected, client_class):
    client = client_class(api_key="unused", base_url=server.url)
    results = client.rerank(model="reranker", query=QUERY, documents=DOCUMENTS, top_n=99).results
    assert [(each.index, each.relevance_score) for each in results] == expected


def test_texts_get_a_bare_list(server, expected):
    reply = rerank(server, documents=None, texts=DOCUMENTS).json()
    assert [(each["index"], each["score"]) for each in reply] == expected


def test_no_documents_and_an_empty_one(server):
    assert rerank(server, documents=[]).json()["results"] == []
    assert len(rerank(server, documents=["", "a"]).json()["results"]) == 2


def test_a_long_document_is_refused_unless_it_may_be_cut(server):
    documents = ["a", PROSE[:5000]]
    refused = rerank(server, documents=documents).json()["error"]
    assert (refused["code"], refused["message"][:11]) == ("context_length_exceeded", "Document 1,")
    short = rerank(server, documents=["a"]).json()["usage"]["total_tokens"]
    assert (
        rerank(server, documents=documents, max_tokens_per_doc=1).json()["usage"]["total_tokens"] == 2 * short
    )
    assert rerank(server, documents=documents, truncate=True).json()["usage"]["total_tokens"] == short + 402


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"documents": None}, "documents"),
        ({"documents": [{"image": "a"}]}, "documents[0].text"),
        ({"documents": ["a"] * 2049}, "documents"),
        ({"query": ""}, "query"),
        ({"top_n": -1}, "top_n"),
        ({"truncate": True, "truncation_direction": "left"}, "truncation_direction"),
        ({"rank_fields": ["title"]}, "rank_fields"),
        ({"model": "embedder"}, "model"),
    ],
)
def test_a_bad_request_is_named(server, fields, param):
    refused = rerank(server, **fields)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, param)


def test_a_server_with_no_reranker_says_so(client):
    assert "No model here does" in rerank(client).json()["error"]["message"]
