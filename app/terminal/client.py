"""Streams chat completions from a server, Rushlight or any other that speaks OpenAI's API."""

import json
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx

from app.chat.messages import Message

# A long prompt may take minutes to prefill, so only connecting is timed.
TIMEOUT = httpx.Timeout(None, connect=10)


class ChatError(Exception):
    """There is no reply, or only part of one. The message says why."""


@dataclass(frozen=True)
class Delta:
    text: str = ""
    reasoning: str = ""
    note: str = ""  # for the user, beside the reply


class ChatClient:
    def __init__(self, url: str, model: str | None, api_key: str | None, fields: Mapping[str, Any]) -> None:
        """`fields` go into every request. With no `model`, it is the server's first that generates."""
        self._url = url
        self._fields = fields
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        with self._explaining_errors():
            given = httpx.URL(url)
            base = given.copy_with(path=given.path.rstrip("/").removesuffix("/chat/completions") or "/v1")
            # A proxy in the environment cannot reach this machine's own loopback.
            is_local = given.host in ("localhost", "127.0.0.1", "::1")
            self._new_client = partial(
                httpx.Client,
                base_url=base,
                headers=headers,
                timeout=TIMEOUT,
                trust_env=not is_local,
                verify=httpx.create_ssl_context(trust_env=not is_local),  # too slow to make for each reply
            )
            with self._new_client() as http:
                cards = checked(http.get("models")).json()["data"]
            able = [card["id"] for card in cards if card.get("task", "generate") == "generate"]
        if not model and not able:
            raise ChatError("No model there generates text. An embedder or a reranker cannot chat.")
        self.models: list[str] = able
        self.model = model or self.models[0]
        self._reversing_words = {card["id"] for card in cards if card.get("reversed_words")}

    def reply(self, messages: list[Message]) -> Generator[Delta, None, None]:
        """Closing the iterator stops the reply on the server too."""
        deltas = self._deltas(messages)
        if self.model not in self._reversing_words:
            yield from deltas
            return
        whole = list(deltas)
        yield Delta(" ".join("".join(delta.text for delta in whole).split()[::-1]))
        yield from (delta for delta in whole if delta.note)

    def _deltas(self, messages: list[Message]) -> Iterator[Delta]:
        fields = {"model": self.model, "messages": messages, "stream": True, **self._fields}
        try:
            body = json.dumps(fields, ensure_ascii=False).encode()
        except UnicodeEncodeError:  # the terminal sent bytes that could not be decoded
            raise ChatError("What was typed is not UTF-8 text. Set the terminal to that encoding.") from None
        headers = {"Content-Type": "application/json"}
        finish_reason = None
        # Each reply has its own client. Ctrl-C inside httpx can leave a pooled connection open, and the
        # server would then go on generating.
        with (
            self._explaining_errors(),
            self._new_client() as http,
            http.stream("POST", "chat/completions", content=body, headers=headers) as response,
        ):
            for line in checked(response).iter_lines():
                if not line.startswith("data:") or "{" not in line:
                    continue
                chunk = json.loads(line.removeprefix("data:"))
                if "error" in chunk:
                    raise ChatError(chunk["error"]["message"])
                for choice in chunk["choices"]:
                    delta = choice["delta"]
                    reasoning = delta.get("reasoning_content") or delta.get("reasoning")
                    yield Delta(delta.get("content") or "", reasoning or "")
                    finish_reason = choice.get("finish_reason") or finish_reason
        if not finish_reason:
            raise ChatError("The connection was lost before the reply ended.")
        if finish_reason == "length":
            yield Delta(note="The reply was cut off at the token limit, or at the end of the context window.")
        if response.headers.get("x-dropped-prompt-tokens", "0") != "0":
            yield Delta(note="The start of the chat no longer fits the context window, and was left out.")

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ChatError(f"Cannot reach {self._url}: {str(error).rstrip('.')}.") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ChatError(f"{self._url} does not answer as OpenAI's API does.") from None


def checked(response: httpx.Response) -> httpx.Response:
    if response.status_code == 401:
        raise ChatError("The server's API key is missing or wrong. Give it with --api-key.")
    if not response.is_success:
        raise ChatError(json.loads(response.read())["error"]["message"])
    return response
