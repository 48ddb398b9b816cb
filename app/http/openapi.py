"""The OpenAPI document, made from the wire structs. Run this module to print it."""

import json
import re
from functools import cache
from typing import Any, NamedTuple

import msgspec

from app.api.chat_completions.structs import ChatChunk, ChatCompletion, ChatRequest
from app.api.completions.structs import Completion, CompletionRequest
from app.api.conversations.structs import (
    Conversation,
    ConversationRequest,
    DeletedConversation,
    ItemList,
    ItemsRequest,
    Page,
)
from app.api.models.structs import ModelCard, ModelList
from app.api.openai.structs import ErrorResponse, Status
from app.api.responses.structs import DeletedResponse, Response, ResponseEvent, ResponseRequest


class Operation(NamedTuple):
    method: str
    path: str
    name: str
    summary: str
    response: Any
    request: Any = None
    chunk: Any = None
    query: Any = None


RESPONSE = "/v1/responses/{response_id}"
CONVERSATION = "/v1/conversations/{conversation_id}"
ITEMS = CONVERSATION + "/items"
OPERATIONS = (
    Operation(
        "post", "/v1/chat/completions", "createChatCompletion", "Reply to a conversation.",
        ChatCompletion, ChatRequest, ChatChunk,
    ),
    Operation(
        "post", "/v1/completions", "createCompletion", "Continue or score a text.",
        Completion, CompletionRequest, Completion,
    ),
    Operation(
        "post", "/v1/responses", "createResponse", "Reply to items, and store the reply.",
        Response, ResponseRequest, ResponseEvent,
    ),
    Operation("get", RESPONSE, "retrieveResponse", "Fetch a stored response.", Response),
    Operation("delete", RESPONSE, "deleteResponse", "Erase a stored response.", DeletedResponse),
    Operation(
        "post", "/v1/conversations", "createConversation", "Start a conversation.",
        Conversation, ConversationRequest,
    ),
    Operation("get", CONVERSATION, "retrieveConversation", "Describe a conversation.", Conversation),
    Operation("delete", CONVERSATION, "deleteConversation", "Erase a conversation.", DeletedConversation),
    Operation("get", ITEMS, "listItems", "List a conversation's items.", ItemList, query=Page),
    Operation("post", ITEMS, "createItems", "Add items to a conversation.", ItemList, ItemsRequest),
    Operation("delete", ITEMS + "/{item_id}", "deleteItem", "Erase an item.", Conversation),
    Operation("get", "/v1/models", "listModels", "List the names of the served model.", ModelList),
    Operation("get", "/v1/models/{model}", "retrieveModel", "Describe the served model.", ModelCard),
    Operation("get", "/health", "health", "Whether the engine is alive.", Status),
    Operation("get", "/ready", "ready", "Whether the server takes new requests.", Status),
    Operation("get", "/metrics", "metrics", "Metrics in Prometheus's text format.", str),
)  # fmt: skip


@cache
def specification() -> dict[str, Any]:
    types = [
        ErrorResponse,
        *(kind for op in OPERATIONS for kind in (op.response, op.request, op.chunk) if kind),
    ]
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, references, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for operation in OPERATIONS:
        paths.setdefault(operation.path, {})[operation.method] = describe(operation, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Rushlight", "version": "1", "description": "An OpenAI-compatible chat server."},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def describe(operation: Operation, schemas: dict[Any, Any]) -> dict[str, Any]:
    def body(kind: Any) -> dict[str, Any]:
        return {"text/plain" if kind is str else "application/json": {"schema": schemas[kind]}}

    success = {"description": "Success.", "content": body(operation.response)}
    failure = {"description": "An error, whose message says what to change.", "content": body(ErrorResponse)}
    described: dict[str, Any] = {
        "operationId": operation.name,
        "summary": operation.summary,
        "responses": {"200": success, "4XX": failure, "5XX": failure},
    }
    if operation.path.startswith("/v1"):
        described["security"] = [{}, {"key": []}]
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", operation.path)
    ]
    for field in msgspec.structs.fields(operation.query) if operation.query else ():
        parameters.append({"name": field.name, "in": "query", "schema": msgspec.json.schema(field.type)})
    if parameters:
        described["parameters"] = parameters
    if operation.request:
        described["requestBody"] = {"required": True, "content": body(operation.request)}
    if operation.chunk:
        data = {"anyOf": [schemas[operation.chunk], schemas[ErrorResponse]]}
        about = "With `stream`, the JSON in each `data:` line."
        success["content"] = body(operation.response) | {
            "text/event-stream": {"schema": data | {"description": about}}
        }
    return described


if __name__ == "__main__":
    print(json.dumps(specification(), indent=2))
