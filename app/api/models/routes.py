"""The routes that describe the served models."""

from datetime import UTC, datetime

import msgspec
from litestar.params import FromPath

from app.api.models.codex_catalog import catalog_entry
from app.api.models.structs import DefaultSampling, ModelCard, ModelList, ModelListQuery
from app.api.openai.errors import openai_errors
from app.http.context import Context
from app.http.routing import Router
from app.serving.served_model import ServedModel

router = Router(openai_errors())


@router.route("GET", "/v1/models", query=ModelListQuery, response=ModelList)
async def list_models(context: Context) -> ModelList:
    """List the names of the served models."""
    models = context.service.models
    cards = [card(served, name, models.default) for served in models for name in served.names]
    if context.query(ModelListQuery).client_version is None:
        return ModelList(cards)
    return ModelList(cards, [catalog_entry(each.id, each.context_length) for each in cards])


@router.route("GET", "/v1/models/{model:path}", response=ModelCard)
async def retrieve_model(model: FromPath[str], context: Context) -> ModelCard:
    """Describe a served model."""
    name = model.removeprefix("/")
    return card(context.service.models.find(name), name, context.service.models.default)


def card(served: ServedModel, name: str, first: ServedModel) -> ModelCard:
    parent = served.model.base
    if parent and not first.model.base:
        parent = first.names[0]  # the base is served too, perhaps under another name
    return ModelCard(
        id=name,
        created=served.created,
        owned_by="rushlight",
        context_length=served.model.context,
        parameters=served.model.parameters,
        precision=served.model.precision,
        default_sampling=msgspec.convert(served.sampling, DefaultSampling, from_attributes=True),
        default_system_prompt=served.system_prompt,
        reversed_words=served.prompter.format.reversed_words,
        step=served.model.step,
        parent=parent,
        display_name=name,
        created_at=datetime.fromtimestamp(served.created, UTC).isoformat(),
        max_input_tokens=served.model.context,
    )
