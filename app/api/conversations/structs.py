"""The JSON of conversations."""

from msgspec import Struct

from app.api.openai.structs import Metadata
from app.api.responses.item_structs import InputItems


class ConversationRequest(Struct):
    items: InputItems | None = None
    metadata: Metadata | None = None


class ItemsRequest(Struct):
    items: InputItems


class ConversationUpdate(Struct):
    metadata: Metadata | None


class Conversation(Struct, tag_field="object", tag="conversation"):
    id: str
    created_at: int
    metadata: dict[str, str]


class DeletedConversation(Struct, tag_field="object", tag="conversation.deleted"):
    id: str
    deleted: bool = True
