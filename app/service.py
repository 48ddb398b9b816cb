"""What the routes are handed: the engine, and what they need to talk to it."""

import time

from msgspec.structs import replace

from app.dialogue import Dialogue
from app.errors import ApiError
from app.generation import Generation
from app.http.exchange import Exchange
from app.metrics import Metrics
from app.prompt.formats import chat_format
from app.prompt.prompter import Prompter
from app.sampling import overlay, sampling_for
from app.settings import Settings
from app.tally import Tally
from app.wire.sampling import GenerationRequest
from engine import Engine, Request, Sampling


class Service:
    def __init__(self, settings: Settings, engine: Engine) -> None:
        self.engine = engine
        self.model = engine.model
        self.names = settings.served_name or (self.model.name,)
        self.created = int(time.time())
        self.defaults = overlay(self.model.sampling, settings)
        self.prompter = Prompter(
            self.model, chat_format(settings.chat_template, self.model), settings.system_prompt
        )
        self.dialogue = Dialogue(self.model, self.prompter)
        self.metrics = Metrics(engine, self.names[0])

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

    def start(self, request: Request, exchange: Exchange) -> Generation:
        """The exchange cancels the generation when it ends, however it ends."""
        tally = Tally(self.metrics, exchange.arrived, sum(map(len, request.prompts)))
        exchange.generation = Generation(self.engine, request, tally)
        return exchange.generation
