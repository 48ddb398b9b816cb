"""The JSON of tokenising. vLLM's and llama-server's field names do not clash, so both are taken."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType, field

from app import limits
from app.api.chat_completions.structs import ChatMessage, ChatRequest


class TokenizeRequest(ChatRequest, kw_only=True):
    """It has one of `messages`, `prompt` and `content`. The body of a chat completion will do as it is."""

    messages: Annotated[list[ChatMessage], Meta(max_length=limits.MESSAGES)] = field(default_factory=list)
    add_generation_prompt: bool | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None  # on for `prompt`
    return_token_strs: bool | None = None
    content: str | None = None
    add_special: bool | None = None  # off for `content`
    parse_special: bool | None = None
    with_pieces: bool | None = None


class Piece(Struct):
    id: int
    piece: str | list[int]  # its bytes, if they are not whole characters


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int | Piece]
    token_strs: list[str] | UnsetType = UNSET


class DetokenizeRequest(Struct):
    tokens: list[int]
    model: str | None = None


class Detokenized(Struct):
    prompt: str
    content: str  # the same text
