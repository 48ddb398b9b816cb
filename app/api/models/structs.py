"""The JSON that describes a model."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from app.api.models.codex_catalog import CatalogEntry


class DefaultSampling(Struct):
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    repeat_last_n: int | None
    no_repeat_ngram_size: int
    max_tokens: int | None
    stop: list[str]


class ModelCard(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str
    context_length: int
    parameters: int
    precision: str
    default_sampling: DefaultSampling
    default_system_prompt: str | None
    reversed_words: bool  # replies come last word first
    step: int | None  # the training step at which the weights were saved, if their files say
    parent: str | None  # an adapter's base model
    # Anthropic's clients read these.
    display_name: str
    created_at: str
    max_input_tokens: int
    type: Literal["model"] = "model"
    lifecycle: Literal["active"] = "active"


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelCard]
    models: list[CatalogEntry] | UnsetType = UNSET


class ModelListQuery(Struct):
    client_version: str | None = None  # Codex sends it when it asks for its catalog
