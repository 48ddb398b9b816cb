"""Sends responses in plain ASGI, for the middleware and for replies that are written as they come."""

from collections.abc import Mapping

from litestar.types import Send


async def send_head(send: Send, status: int, headers: Mapping[str, str]) -> None:
    encoded = [(name.lower().encode(), value.encode("latin-1")) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": encoded})


async def send_body(send: Send, body: bytes, more: bool = False) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": more})


async def send_whole(send: Send, status: int, json: bytes, headers: Mapping[str, str] | None = None) -> None:
    about_body = {"content-type": "application/json", "content-length": str(len(json))} if json else {}
    await send_head(send, status, {**about_body, **(headers or {})})
    await send_body(send, json)
