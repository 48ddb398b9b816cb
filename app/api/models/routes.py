"""The routes that describe the served models."""

from datetime import UTC, datetime

import msgspec
from litestar.params import FromPath

from app.api.models.codex_catalog import catalog_entry
from app.api.models.structs import DefaultSampling, ModelCard, ModelList, ModelListQuery
from app.api.openai.errors import openai_errors
from app.http.context import Context
from app.http.routing import Router
from app.serving.models.registry import ModelRegistry

router = Router(openai_errors())


@router.route("GET", "/v1/models", query=ModelListQuery, response=ModelList, is_polled=True)
async def list_models(context: Context) -> ModelList:
    """List the names of the served models."""
    models = context.service.models
    cards = [card(name, models) for listing in models for name in listing.names]
    if context.query(ModelListQuery).client_version is None:
        return ModelList(cards)
    windows = {each.id: each.context_length for each in cards if each.task == "generate"}
    return ModelList(cards, [catalog_entry(name, window) for name, window in windows.items() if window])


@router.route("GET", "/v1/models/{model:path}", response=ModelCard)
async def retrieve_model(model: FromPath[str], context: Context) -> ModelCard:
    """Describe a served model."""
    return card(model.removeprefix("/"), context.service.models)


def card(name: str, models: ModelRegistry) -> ModelCard:
    listing = models.find(name)
    slot, facts = models.slot_of(listing), listing.facts
    parent = facts.base
    if listing.adapter and not slot.listings[0].facts.base:
        parent = slot.name  # the base is served too, perhaps under another name
    return ModelCard(
        id=name,
        created=facts.created,
        owned_by="rushlight",
        task=listing.task,
        status=slot.status,
        context_length=facts.context,
        parameters=facts.parameters,
        precision=facts.precision,
        dimensions=facts.dimensions,
        default_sampling=msgspec.convert(facts.sampling, DefaultSampling | None, from_attributes=True),
        default_system_prompt=facts.system_prompt,
        reversed_words=facts.reversed_words,
        step=facts.step,
        parent=parent,
        display_name=name,
        created_at=datetime.fromtimestamp(facts.created, UTC).isoformat(),
        max_input_tokens=facts.context,
    )
