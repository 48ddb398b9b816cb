"""The routes of embeddings and reranking."""

from functools import partial

from litestar.types import ASGIApp

from app.api.openai.errors import openai_errors
from app.api.pooling.structs import EmbeddingList, EmbeddingRequest, RankedText, Ranking, RerankRequest
from app.api.pooling.translate import documents_of, embedding_request, rerank_request
from app.api.pooling.writer import EmbeddingWriter, RankingWriter
from app.errors import Subject
from app.http.context import Context
from app.http.reply import WholeReply
from app.http.routing import Router

router = Router(openai_errors({Subject.PROMPT: "input"}))
rerank_route = partial(
    router.route, "POST", request=RerankRequest, response=Ranking | list[RankedText], runs_model=True
)


@router.route("POST", "/v1/embeddings", request=EmbeddingRequest, response=EmbeddingList, runs_model=True)
async def create_embedding(context: Context) -> ASGIApp:
    """Embed texts, or token ids."""
    body, lease = await context.admit(EmbeddingRequest, "embed")
    request = await context.prepare(embedding_request, body, lease, context.allowance)
    generation = context.generate(lease, request, dropped_tokens=None)
    return WholeReply(generation, EmbeddingWriter(body, lease.name, request), context.allowance).sender()


@rerank_route("/v1/rerank")
async def rerank(context: Context) -> ASGIApp:
    """Sort documents by their relevance to a query."""
    body, lease = await context.admit(RerankRequest, "rerank")
    documents = documents_of(body)
    request = await context.prepare(rerank_request, body, documents, lease, context.allowance)
    generation = context.generate(lease, request, dropped_tokens=None)
    writer = RankingWriter(body, documents, lease.name, request)
    return WholeReply(generation, writer, context.allowance).sender()


@rerank_route("/v2/rerank")
async def rerank_v2(context: Context) -> ASGIApp:
    """The same as /v1/rerank, where Cohere's second client looks for it."""
    return await rerank(context)


@rerank_route("/rerank")
async def rerank_at_root(context: Context) -> ASGIApp:
    """The same as /v1/rerank, where llama-server's and vLLM's clients may look for it."""
    return await rerank(context)
