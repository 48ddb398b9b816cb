"""Finds a served model by the name in a request, and leases it to that request."""

import threading
from collections.abc import Iterator, Sequence

from app.errors import ApiError
from app.serving.models.slot import Lease, Listing, Slot
from engine import Engine, Load, Task, Unavailable

# For each task: what a model does, and how a client asks for it.
ABILITIES: dict[Task, tuple[str, str]] = {
    "generate": ("generate text", "/v1/chat/completions"),
    "embed": ("make embeddings", "/v1/embeddings"),
    "rerank": ("rerank documents", "/v1/rerank"),
}


class ModelRegistry:
    """Any thread may use it."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self.default = slots[0].listings[0]
        self.load_wanted = threading.Event()  # set when a request names a model that is not loaded
        self._slot_of = {listing: slot for slot in slots for listing in slot.listings}
        self._by_name = {name: listing for listing in self for name in listing.names}
        self._is_draining = False

    def __iter__(self) -> Iterator[Listing]:
        return iter(self._slot_of)

    def __len__(self) -> int:
        return len(self._slot_of)

    @property
    def healthy(self) -> bool:
        return all(slot.healthy for slot in self.slots)

    @property
    def admitting(self) -> bool:
        return not self._is_draining and all(slot.admitting for slot in self.slots)

    def slot_of(self, listing: Listing) -> Slot:
        return self._slot_of[listing]

    def engines(self) -> list[Engine]:
        return [engine for slot in self.slots for engine in slot.engines()]

    def find(self, name: str) -> Listing:
        if name not in self._by_name:
            names = " or ".join(map(repr, self._by_name))
            message = f"The model {name[:200]!r} is not served here. Use {names}."
            raise ApiError(message, status=404, param="model", code="model_not_found")
        return self._by_name[name]

    def check_room(self, owner: str) -> None:
        """Raise if any request of this owner would be refused now, whichever model it names."""
        if self._is_draining:
            raise Unavailable
        if len(self.slots) == 1:
            self.slots[0].check_room(owner)

    def lease(self, name: str | None, task: Task | None) -> Lease:
        """With no name, it is the first model that does the task. With no task, any will do."""
        able = next((listing for listing in self if task in (None, listing.task)), None)
        listing = self.find(name) if name else able or self.default
        if task and listing.task != task:
            raise wrong_task(name or listing.names[0], listing.task, task, able)
        lease = self._slot_of[listing].lease(listing, name or listing.names[0])
        if lease.is_waiting:
            self.load_wanted.set()
        return lease

    def loads(self) -> dict[str, Load]:
        """By model."""
        return {listing.names[0]: slot.load(listing.adapter) for listing, slot in self._slot_of.items()}

    def drain(self) -> None:
        self._is_draining = True
        for slot in self.slots:
            slot.drain()


def wrong_task(name: str, own: Task, wanted: Task, able: Listing | None) -> ApiError:
    way_out = f"Use {able.names[0]!r}." if able else "No model here does. Add one to `rushlight serve`."
    message = f"The model {name!r} does not {ABILITIES[wanted][0]}; it serves {ABILITIES[own][1]}. {way_out}"
    return ApiError(message, param="model", code="wrong_model_task")
