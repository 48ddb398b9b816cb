"""What is known about one HTTP request, from its arrival to its end."""

import time
from dataclasses import dataclass, field

from litestar.types import Scope

from app.errors import ApiError
from app.http.errors import ErrorFormat, as_api_error
from app.http.routing import Route
from app.serving.models.lease import Lease
from app.serving.requests.generation import Generation, outcome_of
from app.serving.requests.memory import Allowance


@dataclass
class Exchange:
    id: str
    route: Route | None
    errors: ErrorFormat
    arrived: float = field(default_factory=time.perf_counter)
    owner: str = ""  # stands for the API key, if one was needed
    status: int = 500
    client_left: bool = False
    lease: Lease | None = None
    allowance: Allowance | None = None
    headers: dict[str, str] = field(default_factory=dict)  # added to the response's

    @staticmethod
    def of(scope: Scope) -> "Exchange":
        exchange: Exchange = scope["state"]["exchange"]
        return exchange

    @property
    def generation(self) -> Generation | None:
        return self.lease.generation if self.lease else None

    @property
    def outcome(self) -> str:
        if self.generation and self.generation.outcome:
            return self.generation.outcome
        return "cancelled" if self.client_left else outcome_of(self.status)

    def release(self) -> None:
        if self.lease:
            self.lease.release()
            self.lease = None  # an idle connection keeps its last exchange, and must not keep a model
        if self.allowance:
            self.allowance.release()

    def explain(self, error: Exception) -> ApiError:
        """The error with its status, and with fields named as this request's protocol names them."""
        return as_api_error(error, self.errors.fields)
