"""The JSON of conversations."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from app.api.openai.structs import Metadata
from app.api.responses.item_structs import InputItems, Item


class ConversationRequest(Struct):
    items: InputItems | None = None
    metadata: Metadata | None = None


class ItemsRequest(Struct):
    items: InputItems


class Page(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class Conversation(Struct, tag_field="object", tag="conversation"):
    id: str
    created_at: int
    metadata: dict[str, str]


class DeletedConversation(Struct, tag_field="object", tag="conversation.deleted"):
    id: str
    deleted: bool = True


class ItemList(Struct, tag_field="object", tag="list"):
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool
