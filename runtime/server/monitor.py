"""Counts what the host does, for `/metrics` and the console."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from contextlib import suppress
from contextvars import Context

import prometheus_client as prom
from attrs import asdict

from callboard.actors.feed import SubscriberLagged
from callboard.api.harness import Harness, host_of
from callboard.messages import events
from callboard.messages.errors import CallboardError
from callboard.server.streams import Connections, first_of

CONTENT_TYPE = "text/plain; version=0.0.4"
_PROBES = 10  # of the loop's lag, each second
_TYPES = (
    *("turn.ended", "model.request-completed", "model.request-failed", "tool.completed"),
    *("compaction.ended", "session.name"),
)


class Monitor:
    def __init__(self, harness: Harness, connections: Connections) -> None:
        self.turns_total = self.turns_failed = 0
        self.model_requests_failed = self.tool_calls_failed = 0
        self._harness = harness
        self._connections = connections
        self._lags = deque([0.0], maxlen=_PROBES)
        self._task: asyncio.Task[None] | None = None
        self._registry = prom.CollectorRegistry()
        prom.ProcessCollector(registry=self._registry)
        self._turns = self._counter("turns", "Turns that ended", "outcome")
        self._requests = self._counter("model_requests", "Model requests that ended", "result")
        self._tools = self._counter("tool_calls", "Tool calls that ran to an end", "stop_reason")
        self._tokens = self._counter("tokens", "Tokens of the turns that ended", "kind")
        self._cost = self._counter("cost", "Cost of the turns that ended")
        self._stalled = self._counter("stalled_connections", "Clients cut off for not reading")
        self.replies = self._counter("http_replies", "HTTP replies", "status")
        self._gauges = {
            name: prom.Gauge(f"callboard_{name}", text, registry=self._registry)
            for name, text in {
                "open_sessions": "Sessions in memory",
                "running_turns": "Turns in progress",
                "queued_prompts": "Prompts that wait for a turn",
                "connections": "Streams, WebSockets and waiting requests",
            }.items()
        }
        self._lag = prom.Histogram(
            "callboard_loop_lag_seconds",
            "How late the event loop ran a timer",
            buckets=(0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5),
            registry=self._registry,
        )

    @property
    def loop_lag(self) -> float:
        return max(self._lags)

    def start(self) -> None:
        """A mounted app gets no lifespan events, so each request calls this. It ends by itself."""
        if not self._task and host_of(self._harness).is_running:
            self._task = asyncio.create_task(self._run(), context=Context())

    async def stopped(self) -> None:
        if self._task:
            await self._task

    async def exposition(self) -> bytes:
        now = asdict(await self._harness.stats()) | {"connections": self._connections.count}
        for name, gauge in self._gauges.items():
            gauge.set(now[name])
        self._stalled.inc(self._connections.stalled)
        self._connections.stalled = 0
        return prom.generate_latest(self._registry)

    def _counter(self, name: str, text: str, *labels: str) -> prom.Counter:
        return prom.Counter(f"callboard_{name}", text, labels, registry=self._registry)

    async def _run(self) -> None:
        with suppress(CallboardError):  # the Harness has closed
            await first_of(self._count(), self._probe())

    async def _count(self) -> None:
        while True:
            with suppress(SubscriberLagged):
                async with self._harness.subscribe(types=_TYPES) as feed:
                    async for event in feed:
                        self._add(event.payload)

    def _add(self, payload: events.Payload) -> None:
        match payload:
            case events.TurnEnded():
                self.turns_total += 1
                if payload.outcome == "failed":
                    self.turns_failed += 1
                self._turns.labels(payload.outcome).inc()
                return  # its totals would count a subagent's requests twice
            case events.RequestCompleted():
                self._requests.labels("completed").inc()
            case events.RequestFailed():
                self.model_requests_failed += 1
                self._requests.labels(payload.kind).inc()
            case events.ToolCompleted():
                if payload.stop_reason == "failed":
                    self.tool_calls_failed += 1
                self._tools.labels(payload.stop_reason).inc()
        if usage := getattr(payload, "usage", None):
            self._cost.inc(max(0, getattr(payload, "cost", 0)))
            for kind in ("input", "output", "cache_read", "cache_write"):
                self._tokens.labels(kind).inc(max(0, getattr(usage, f"{kind}_tokens")))

    async def _probe(self) -> None:
        while True:
            due = time.monotonic() + 1 / _PROBES  # uvloop's own clock has whole milliseconds
            await asyncio.sleep(1 / _PROBES)
            self._lags.append(max(0, time.monotonic() - due))
            self._lag.observe(self._lags[-1])
