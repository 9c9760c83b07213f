"""What this server remembers from one request to the next. To forget any of it is safe."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

from callboard.messages.events import Event
from callboard.server.front_ends.conversation import Conversation, Exchange

_MOST_FOLDS, _MOST_RUNS = 256, 10_000


class Folds:
    """The logs of the latest threads, so that a request reads only the events since the last."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, Conversation] = OrderedDict()

    def take(self, session_id: str, first: Sequence[Event]) -> Conversation:
        """One request has it at a time. `first` tells a session from a deleted one of that id."""
        log = self._kept.pop(session_id, None)
        return log if log and log.first in first else Conversation(session_id)

    def keep(self, log: Conversation) -> None:
        self._kept[log.state.session_id] = log
        if len(self._kept) > _MOST_FOLDS:
            self._kept.popitem(last=False)


class Deliveries:
    """Which replies were streamed to their end, for clients that do not say what they have seen."""

    def __init__(self) -> None:
        self._runs: OrderedDict[str, int] = OrderedDict()  # by turn: the hash of the run's id

    def add(self, exchange: Exchange, run_id: str | None) -> None:
        if exchange.ending and exchange.turns:
            self._runs[exchange.turns[-1]] = hash(run_id)
            if len(self._runs) > _MOST_RUNS:
                self._runs.popitem(last=False)

    def has(self, exchange: Exchange) -> bool:
        return bool(exchange.ending and exchange.turns and exchange.turns[-1] in self._runs)

    def went_to(self, exchange: Exchange, run_id: str) -> bool:
        return self.has(exchange) and self._runs[exchange.turns[-1]] == hash(run_id)
