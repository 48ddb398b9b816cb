"""A real embedder and a real reranker, and the examples of docs/retrieval.md against one server."""

import re
from pathlib import Path

import numpy
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from tests.support.encoders import cosines
from tests.support.models import EMBEDDER, PROSE, REAL_MODEL, RERANKER
from tests.support.serving import command

MANUAL = Path(__file__).parents[2] / "docs/retrieval.md"
SENTENCES = [each for each in re.split(r"(?<=\.) ", PROSE[:40_000]) if 20 < len(each) < 500][:100]


@pytest.fixture(scope="module")
def server():
    with command(REAL_MODEL, EMBEDDER, RERANKER, "--device", "cpu") as client:
        yield client


def test_the_vectors_are_sentence_transformers_own(server):
    data = server.post("/v1/embeddings", json={"input": SENTENCES}).json()["data"]
    expected = SentenceTransformer(EMBEDDER, device="cpu").encode(SENTENCES)
    assert cosines(numpy.array([each["embedding"] for each in data]), expected).min() > 0.999


@pytest.mark.parametrize("query", ["What does the assert statement do?", "How is a list item assigned?"])
def test_the_ranking_is_transformers_own(server, query):
    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANKER)
    oracle = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    documents = SENTENCES[:40]
    with torch.no_grad():
        logits = oracle(**tokenizer([query] * 40, documents, padding=True, return_tensors="pt")).logits[:, 0]
    results = server.post("/v1/rerank", json={"query": query, "documents": documents}).json()["results"]
    in_our_order = logits[[each["index"] for each in results]]
    assert [each["relevance_score"] for each in results] == pytest.approx(in_our_order.tolist(), abs=0.3)
    assert in_our_order[0] == logits.max()


def test_the_manuals_examples(server, capsys, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    examples = "\n".join(re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL))
    examples = examples.replace("http://127.0.0.1:8000", server.url)
    names = {}
    exec(examples.replace("HuggingFaceTB/SmolLM2-360M-Instruct", REAL_MODEL), names)
    assert [note.page_content for note in names["found"]] == ["The spare key is under the blue flowerpot."]
    assert "flowerpot" in names["answer"].content
    assert capsys.readouterr().out.startswith("384\n")
