"""Sends responses in plain ASGI, for the middleware and for replies that are written as they come."""

from collections.abc import Iterable, Mapping
from urllib.parse import quote

from litestar.types import Receive, Send

# A long body goes out in pieces, so that a slow client's copy of it is never held outside the memory budget.
PIECE_BYTES = 256 << 10
# Proxies refuse a response whose headers pass a few kilobytes.
HEADER_ITEMS = 16
HEADER_ITEM_CHARACTERS = 64
CLIENT_LEFT = 499  # nginx's status for this; only the log ever sees it


def header_list(texts: Iterable[str]) -> str:
    """A client's texts as one header's value: distinct, percent-encoded, bounded and comma-separated."""
    escaped = (quote(text[:HEADER_ITEM_CHARACTERS], safe="")[:HEADER_ITEM_CHARACTERS] for text in texts)
    distinct = list(dict.fromkeys(filter(None, escaped)))
    return ",".join(distinct[:HEADER_ITEMS])


async def send_head(send: Send, status: int, headers: Mapping[str, str]) -> None:
    encoded = [(name.lower().encode(), value.encode("latin-1")) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": encoded})


async def send_body(send: Send, body: bytes, more: bool = False) -> None:
    for start in range(0, len(body) or 1, PIECE_BYTES):
        end = start + PIECE_BYTES
        await send(
            {"type": "http.response.body", "body": body[start:end], "more_body": more or end < len(body)}
        )


async def send_whole(send: Send, status: int, json: bytes, headers: Mapping[str, str] | None = None) -> None:
    about_body = {"content-type": "application/json", "content-length": str(len(json))} if json else {}
    await send_head(send, status, {**about_body, **(headers or {})})
    await send_body(send, json)


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
