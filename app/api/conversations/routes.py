"""`/v1/conversations`."""

import asyncio
import time
from typing import Any

import msgspec
from litestar import Request, delete, get, post
from litestar.di import NamedDependency
from litestar.params import FromPath

from app.api.conversations.structs import (
    Conversation,
    ConversationRequest,
    DeletedConversation,
    ItemList,
    ItemsRequest,
    Page,
)
from app.api.openai.structs import new_id
from app.api.responses.item_structs import Item
from app.api.responses.items import items_of
from app.history.store import Store
from app.http.body import decode, name_field

ONE = "/v1/conversations/{conversation_id:str}"
JSON = "application/json"


@post("/v1/conversations", status_code=200)
async def create_conversation(request: Request[Any, Any, Any], store: NamedDependency[Store]) -> Conversation:
    def create(raw: bytes) -> Conversation:
        body = decode(raw or b"{}", ConversationRequest)
        conversation = Conversation(new_id("conv"), int(time.time()), body.metadata or {})
        store.add_conversation(conversation, items_of(body.items or [], "items", store.item))
        return conversation

    return await asyncio.to_thread(create, await request.body())


@get(ONE, sync_to_thread=True, media_type=JSON)
def retrieve_conversation(conversation_id: FromPath[str], store: NamedDependency[Store]) -> bytes:
    return store.conversation(conversation_id)


@delete(ONE, status_code=200, sync_to_thread=True)
def delete_conversation(conversation_id: FromPath[str], store: NamedDependency[Store]) -> DeletedConversation:
    store.delete_conversation(conversation_id)
    return DeletedConversation(conversation_id)


@get(f"{ONE}/items", sync_to_thread=True)
def list_items(
    conversation_id: FromPath[str], request: Request[Any, Any, Any], store: NamedDependency[Store]
) -> ItemList:
    try:
        page = msgspec.convert(dict(request.query_params), Page, strict=False)
    except msgspec.ValidationError as error:
        raise name_field(str(error)) from None
    items = store.items(conversation_id, page.after, page.limit + 1, newest_first=page.order == "desc")
    return listing(items[: page.limit], has_more=len(items) > page.limit)


@post(f"{ONE}/items", status_code=200)
async def create_items(
    conversation_id: FromPath[str], request: Request[Any, Any, Any], store: NamedDependency[Store]
) -> ItemList:
    def create(raw: bytes) -> ItemList:
        items = items_of(decode(raw, ItemsRequest).items, "items", store.item)
        store.add_items(conversation_id, items)
        return listing(items, has_more=False)

    return await asyncio.to_thread(create, await request.body())


@delete(f"{ONE}/items/{{item_id:str}}", status_code=200, sync_to_thread=True, media_type=JSON)
def delete_item(
    conversation_id: FromPath[str], item_id: FromPath[str], store: NamedDependency[Store]
) -> bytes:
    return store.delete_item(conversation_id, item_id)


def listing(items: list[Item], has_more: bool) -> ItemList:
    return ItemList(items, items[0].id if items else None, items[-1].id if items else None, has_more)
