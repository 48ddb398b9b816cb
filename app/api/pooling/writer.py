"""Writes the engine's vectors as embeddings, or as a ranking."""

from base64 import b64encode

from app.api.openai.structs import encoded
from app.api.pooling.structs import (
    Document,
    Embedding,
    EmbeddingList,
    EmbeddingRequest,
    InputUsage,
    RankedDocument,
    RankedText,
    Ranking,
    RerankRequest,
)
from app.http.reply import WholeWriter
from app.ids import new_id
from engine import Pooled, Request


def usage_of(request: Request) -> InputUsage:
    tokens = sum(map(len, request.prompts))
    return InputUsage(prompt_tokens=tokens, total_tokens=tokens)


class EmbeddingWriter(WholeWriter[Pooled]):
    def __init__(self, body: EmbeddingRequest, model: str, request: Request) -> None:
        self._as_base64 = body.encoding_format == "base64"
        self._model = model
        self._usage = usage_of(request)
        self._embeddings: dict[int, Embedding] = {}

    def add(self, pooled: Pooled) -> None:
        values = b64encode(pooled.vector).decode() if self._as_base64 else pooled.vector.tolist()
        self._embeddings[pooled.index] = encoded(Embedding(pooled.index, values))

    def whole(self) -> EmbeddingList:
        in_order = [self._embeddings[index] for index in range(len(self._embeddings))]
        return EmbeddingList(in_order, self._model, self._usage)


class RankingWriter(WholeWriter[Pooled]):
    def __init__(self, body: RerankRequest, documents: list[str], model: str, request: Request) -> None:
        self._body = body
        self._documents = documents
        self._model = model
        self._usage = usage_of(request)
        self._scores = [0.0] * len(documents)

    def add(self, pooled: Pooled) -> None:
        [self._scores[pooled.index]] = pooled.vector

    def whole(self) -> Ranking | list[RankedText]:
        scores = self._scores
        best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: self._body.top_n or None]
        if self._body.documents is None:
            return [RankedText(index, scores[index]) for index in best]
        results = [RankedDocument(index, scores[index]) for index in best]
        if self._body.return_documents is not False:
            for result in results:
                result.document = Document(self._documents[result.index])
        return Ranking(new_id("rerank"), self._model, results, self._usage)
