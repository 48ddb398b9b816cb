"""Sends responses in plain ASGI, for the middleware and for replies that are written as they come."""

from collections.abc import Mapping

from litestar.types import Send

# A long body goes out in pieces, so that a slow client's copy of it is never held outside the memory budget.
PIECE_BYTES = 256 << 10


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
