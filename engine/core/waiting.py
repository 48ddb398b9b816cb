"""The sequences that wait for a place in the batch."""

from collections import deque

from engine.sequence import Sequence


class WaitingQueue:
    """A first-in, first-out queue for each owner. The owners take turns."""

    def __init__(self) -> None:
        self._queues: dict[str, deque[Sequence]] = {}  # none is empty

    def owners(self) -> list[str]:
        """The owner whose last turn is longest ago comes first."""
        return list(self._queues)

    def of(self, owner: str) -> deque[Sequence]:
        return self._queues[owner]

    def append(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.owner, deque()).append(sequence)

    def prepend(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.owner, deque()).appendleft(sequence)

    def remove(self, sequence: Sequence) -> None:
        queue = self._queues[sequence.owner]
        queue.remove(sequence)
        if not queue:
            del self._queues[sequence.owner]

    def take_turn(self, sequence: Sequence) -> None:
        """Remove a sequence that has been admitted, and send its owner to the back."""
        self._queues[sequence.owner] = self._queues.pop(sequence.owner)
        self.remove(sequence)
