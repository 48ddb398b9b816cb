"""What the routes are handed: the engine, and what they need to talk to it."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from msgspec.structs import replace
from platformdirs import user_data_path

from app.api.openai.sampling import GenerationRequest
from app.chat.processor import Dialogue
from app.chat.prompt.formats import chat_format
from app.chat.prompt.prompter import Prompter
from app.config.settings import Settings
from app.errors import ApiError, StartupError
from app.history.database import Database
from app.http.exchange import Exchange
from app.serving.generation import Generation
from app.serving.metrics import Metrics
from app.serving.sampling import overlay, sampling_for
from app.serving.stats import Tally
from engine import Engine, PromptTooLong, QueueFull, Request, Sampling, UnknownCharacter

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
# Enough that a few slow schemas hold nobody up. They are apart from the threads that finish replies.
PREPARERS = 16


class Service:
    def __init__(self, settings: Settings, engine: Engine) -> None:
        self.settings, self.engine = settings, engine
        self.model = engine.model
        self.names = settings.served_name or (self.model.name,)
        self.created = int(time.time())
        self.defaults = overlay(self.model.sampling, settings)
        self.prompter = Prompter(
            self.model, chat_format(settings.chat_template, self.model), settings.system_prompt
        )
        self.dialogue = Dialogue(self.model, self.prompter)
        self.metrics = Metrics(engine, self.names[0])
        folder = Path(settings.data_dir).expanduser() if settings.data_dir else user_data_path("rushlight")
        self.database = Database(folder, settings.retention_days)
        self.database.check()
        self._preparers = ThreadPoolExecutor(PREPARERS, "prepare")
        self._preparing, self._most_preparing = 0, settings.max_batch + settings.max_queue
        self.truncates = settings.overflow == "truncate"
        if settings.system_prompt:
            self._read_system_prompt()

    def _read_system_prompt(self) -> None:
        """Into the cache, ahead of the first request."""
        try:
            prompt = self.prompter.prompt([{"role": "user", "content": ""}])
            self.engine.submit(Request(prompts=[prompt], sampling=Sampling(max_tokens=0)), lambda _: None)
        except (ApiError, PromptTooLong, UnknownCharacter) as error:
            raise StartupError(
                f"The system prompt cannot be used: {error}. Change --system-prompt."
            ) from None

    async def prepare(self, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """Do the work that grows with a request's size on a thread, unless it would be refused anyway."""
        self.engine.check_room()
        if self._preparing >= self._most_preparing:
            raise QueueFull
        self._preparing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._preparers, work, *arguments)
        finally:
            self._preparing -= 1

    def served_name(self, asked: str | None) -> str:
        if asked and asked not in self.names:
            message = (
                f"The model {asked[:200]!r} is not served here. Use {' or '.join(map(repr, self.names))}."
            )
            raise ApiError(message, status=404, param="model", code="model_not_found")
        return asked or self.names[0]

    def sampling(self, request: GenerationRequest, stops: tuple[str, ...] = ()) -> Sampling:
        defaults = replace(self.defaults, stop=(*self.defaults.stop, *stops))
        return sampling_for(request, defaults, self.model.size)

    def start(self, request: Request, exchange: Exchange, dropped_tokens: int | None) -> Generation:
        """The exchange cancels the generation when it ends, however it ends."""
        tally = Tally(self.metrics, exchange.arrived, sum(map(len, request.prompts)))
        exchange.generation = Generation(self.engine, request, tally)
        if dropped_tokens is not None:
            exchange.headers["x-dropped-prompt-tokens"] = str(dropped_tokens)
        return exchange.generation
