"""Which replies this server has streamed to their end.

It is only a hint, for clients that do not say what they have seen. To forget one is safe: the reply
is then shown again, and is not run again.
"""

from __future__ import annotations

from collections import OrderedDict

from callboard.server.front_ends.conversation import Exchange

_MOST = 10_000


class Deliveries:
    def __init__(self) -> None:
        self._runs: OrderedDict[str, int] = OrderedDict()  # by turn: the hash of the run's id

    def add(self, exchange: Exchange, run_id: str | None) -> None:
        if exchange.ending and exchange.turns:
            self._runs[exchange.turns[-1]] = hash(run_id)
            if len(self._runs) > _MOST:
                self._runs.popitem(last=False)

    def has(self, exchange: Exchange) -> bool:
        return bool(exchange.ending and exchange.turns and exchange.turns[-1] in self._runs)

    def went_to(self, exchange: Exchange, run_id: str) -> bool:
        return self.has(exchange) and self._runs[exchange.turns[-1]] == hash(run_id)
