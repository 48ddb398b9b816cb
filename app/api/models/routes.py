"""`GET /v1/models`."""

import msgspec
from litestar import get
from litestar.di import NamedDependency
from litestar.params import FromPath

from app.api.models.structs import DefaultSampling, ModelCard, ModelList
from app.serving.service import Service


@get("/v1/models")
async def list_models(service: NamedDependency[Service]) -> ModelList:
    return ModelList([card(service, name) for name in service.names])


@get("/v1/models/{name:path}")
async def retrieve_model(name: FromPath[str], service: NamedDependency[Service]) -> ModelCard:
    return card(service, service.served_name(name.removeprefix("/")))


def card(service: Service, name: str) -> ModelCard:
    model = service.model
    defaults = msgspec.convert(service.defaults, DefaultSampling, from_attributes=True)
    return ModelCard(
        name,
        service.created,
        "rushlight",
        model.context,
        model.parameters,
        model.precision,
        defaults,
        service.settings.system_prompt,
        service.prompter.format.reversed_words,
    )
