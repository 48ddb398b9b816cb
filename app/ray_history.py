"""The one history of a Ray Serve application: a deployment holds the file, and the replicas call it."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, cast

from ray import serve
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle

from app import limits
from app.config.settings import Settings
from app.errors import ApiError
from app.history.history import LocalHistory, maintain_forever
from app.history.store import Store
from app.process.logs import set_up_logging

# The file is on one machine's disk, so the deployment must come back to that machine after a restart.
ON_THE_HEAD_NODE = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
# This is high, so that writes which wait for the file's lock never hold up the reads.
MAX_ONGOING_CALLS = 1024
CALL_SECONDS = 60


class CallResult(NamedTuple):
    value: Any  # or the `ApiError` that was raised, since Ray would wrap it in an error of its own
    loaded_bytes: int  # by the request so far


def history_deployment(settings: Settings) -> serve.Application:
    deployment = serve.deployment(
        HistoryOwner,
        name="history",
        ray_actor_options=ON_THE_HEAD_NODE,
        max_ongoing_requests=MAX_ONGOING_CALLS,
    )
    application: serve.Application = deployment.bind(settings)
    return application


class HistoryOwner:
    def __init__(self, settings: Settings) -> None:
        set_up_logging(settings)
        self._history = LocalHistory(settings.data_folder, settings.retention_days)
        self._upkeep = asyncio.create_task(maintain_forever(self._history))

    async def call(
        self, owner: str, loaded_bytes: int, method: str, *arguments: Any, **named: Any
    ) -> CallResult:
        store = self._history.store_for(owner, charge=lambda _: None)
        store.loaded_bytes = loaded_bytes
        try:
            value = await getattr(store, method)(*arguments, **named)
        except ApiError as error:
            value = error
        return CallResult(value, store.loaded_bytes)


class RemoteHistory:
    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle

    def store_for(self, owner: str, charge: Callable[[int], None]) -> Store:
        return cast(Store, RemoteStore(self._handle, owner, charge))

    async def maintain(self) -> None:
        """The deployment does this itself."""


class RemoteStore:
    """Forwards each of `Store`'s methods. Each is a whole transaction, so one call is enough for it."""

    def __init__(self, handle: DeploymentHandle[Any], owner: str, charge: Callable[[int], None]) -> None:
        self._handle = handle
        self._owner = owner
        self._charge = charge
        self._loaded_bytes = 0

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return partial(self._call, method)

    async def _call(self, method: str, *arguments: Any, **named: Any) -> Any:
        try:
            async with asyncio.timeout(CALL_SECONDS):
                value, loaded_bytes = await self._handle.call.remote(
                    self._owner, self._loaded_bytes, method, *arguments, **named
                )
        except (TimeoutError, RayError) as error:
            message = "The server's stored history cannot be reached. Try again shortly."
            raise ApiError(
                message, status=503, code="storage_failed", headers={"Retry-After": "1"}
            ) from error
        if isinstance(value, ApiError):
            raise value
        self._charge(min(loaded_bytes - self._loaded_bytes, limits.STORED_BYTES))
        self._loaded_bytes = loaded_bytes
        return value
