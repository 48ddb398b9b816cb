"""The routes of stored conversations and their items."""

import asyncio
import time

import msgspec
from litestar.params import FromPath

from app.api.conversations.structs import (
    Conversation,
    ConversationRequest,
    DeletedConversation,
    ItemList,
    ItemsRequest,
    Page,
)
from app.api.openai.errors import openai_errors
from app.api.responses.item_structs import Item
from app.api.responses.items import decode_items, encode_items, items_of
from app.history.store import Record
from app.http.body import decode
from app.http.context import Context
from app.http.routing import Router
from app.ids import new_id

CONVERSATION = "/v1/conversations/{conversation_id:str}"
ITEMS = f"{CONVERSATION}/items"
router = Router(openai_errors())


@router.route("POST", "/v1/conversations", request=ConversationRequest, response=Conversation)
async def create_conversation(context: Context) -> Conversation:
    """Start a conversation."""

    def create(raw: bytes) -> Conversation:
        body = decode(raw or b"{}", ConversationRequest)
        conversation = Conversation(new_id("conv"), int(time.time()), body.metadata or {})
        items = encode_items(items_of(body.items or [], "items", context.store))
        context.store.add_conversation(Record(conversation.id, msgspec.json.encode(conversation)), items)
        return conversation

    return await asyncio.to_thread(create, await context.http.body())


@router.route("GET", CONVERSATION, response=Conversation)
def retrieve_conversation(conversation_id: FromPath[str], context: Context) -> bytes:
    """Describe a conversation."""
    return context.store.conversation(conversation_id)


@router.route("DELETE", CONVERSATION, response=DeletedConversation)
def delete_conversation(conversation_id: FromPath[str], context: Context) -> DeletedConversation:
    """Erase a conversation."""
    context.store.delete_conversation(conversation_id)
    return DeletedConversation(conversation_id)


@router.route("GET", ITEMS, query=Page, response=ItemList)
def list_items(conversation_id: FromPath[str], context: Context) -> ItemList:
    """List a conversation's items."""
    page = context.query(Page)
    bodies = context.store.items(
        conversation_id, page.after, page.limit + 1, newest_first=page.order == "desc"
    )
    return listing(decode_items(bodies[: page.limit]), has_more=len(bodies) > page.limit)


@router.route("POST", ITEMS, request=ItemsRequest, response=ItemList)
async def create_items(conversation_id: FromPath[str], context: Context) -> ItemList:
    """Add items to a conversation."""

    def create(raw: bytes) -> ItemList:
        items = items_of(decode(raw, ItemsRequest).items, "items", context.store)
        context.store.add_items(conversation_id, encode_items(items))
        return listing(items, has_more=False)

    return await asyncio.to_thread(create, await context.http.body())


@router.route("DELETE", f"{ITEMS}/{{item_id:str}}", response=Conversation)
def delete_item(conversation_id: FromPath[str], item_id: FromPath[str], context: Context) -> bytes:
    """Erase an item."""
    return context.store.delete_item(conversation_id, item_id)


def listing(items: list[Item], has_more: bool) -> ItemList:
    if not items:
        return ItemList([], None, None, has_more)
    return ItemList(items, items[0].id, items[-1].id, has_more)
