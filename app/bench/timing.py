"""Streams replies from one server and times them.

It uses urllib because its cost per chunk is the lowest, and it may share its cores with the server.
"""

import http.client
import re
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import msgspec

TIMEOUT_SECONDS = 600
Message = dict[str, str]


class BenchError(Exception):
    """A server cannot be measured. The message says why."""


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_tokens: int
    tokens: int
    sent: float
    arrivals: list[float]  # of each piece of text


class Server:
    def __init__(self, given: str, api_key: str | None = None) -> None:
        """`given` is [NAME=]URL[#MODEL]."""
        if not (parts := re.fullmatch(r"(?:([\w .-]+)=)?(https?://[^/#\s]+)([^#\s]*)(?:#(.+))?", given)):
            raise BenchError(f"{given} is not a URL. Give one like http://127.0.0.1:8000/v1.")
        name, origin, path, model = parts.groups()
        self.url = origin + (path.rstrip("/") or "/v1")
        self.name = name or urlsplit(origin).netloc
        self._api_key = api_key
        # A proxy would be timed along with the server.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self.model: str = model or self._first_model()

    def chat(self, messages: list[Message], max_tokens: int, temperature: float = 0.8) -> Reply:
        body = {
            "model": self.model, "messages": messages, "max_tokens": max_tokens, "temperature": temperature,
            "top_p": 0.95, "stream": True, "stream_options": {"include_usage": True},
        }  # fmt: skip
        pieces, arrivals, usage, sent = [], [], dict[str, int](), time.perf_counter()
        with self._call("/chat/completions", body) as response:
            for line in response:
                if not line.startswith(b"data:") or b"{" not in line:
                    continue
                chunk = msgspec.json.decode(line[5:])
                if "error" in chunk:
                    raise BenchError(f"{self.name} failed in mid-stream: {chunk['error']}")
                usage = chunk.get("usage") or usage
                delta = (chunk["choices"] or [{}])[0].get("delta") or {}
                if piece := delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning"):
                    pieces.append(piece)
                    arrivals.append(time.perf_counter())
        tokens = usage.get("completion_tokens", len(pieces))
        return Reply(
            "".join(pieces), usage.get("prompt_tokens", 0), tokens, sent, arrivals or [time.perf_counter()]
        )

    def _first_model(self) -> str:
        with self._call("/models") as response:
            return str(msgspec.json.decode(response.read())["data"][0]["id"])

    @contextmanager
    def _call(self, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        data = None if body is None else msgspec.json.encode(body)
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        try:
            with self._opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                yield response
        except urllib.error.HTTPError as error:
            said = " ".join(error.read(300).decode(errors="replace").split())
            raise BenchError(f"{self.url}{path} answered {error.code}: {said}") from None
        except (OSError, http.client.HTTPException) as error:
            raise BenchError(f"Cannot reach {self.url}: {getattr(error, 'reason', error)}.") from None
        except (ValueError, LookupError, TypeError):
            raise BenchError(f"{self.url}{path} does not answer as OpenAI's API does.") from None
