"""The JSON that describes a model."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from app.api.models.codex_catalog import CatalogEntry
from app.serving.models.slot import Status
from engine import Task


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
    """What only a load can show is null until the model has first been loaded."""

    id: str
    created: int
    owned_by: str
    task: Task
    status: Status
    context_length: int | None
    parameters: int | None
    precision: str | None
    dimensions: int | None  # of an embedding
    default_sampling: DefaultSampling | None
    default_system_prompt: str | None
    reversed_words: bool  # replies come last word first
    step: int | None  # the training step at which the weights were saved, if their files say
    parent: str | None  # an adapter's base model
    # Anthropic's clients read these.
    display_name: str
    created_at: str
    max_input_tokens: int | None
    type: Literal["model"] = "model"
    lifecycle: Literal["active"] = "active"


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelCard]
    models: list[CatalogEntry] | UnsetType = UNSET


class ModelListQuery(Struct):
    client_version: str | None = None  # Codex sends it when it asks for its catalog
