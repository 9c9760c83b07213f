"""Test an agent with no network, crash it, replay its logs, or test a store of your own."""

from callboard.testing.conformance import IndexedStoreConformance, StoreConformance
from callboard.testing.crashes.search import crash_test
from callboard.testing.replaying.report import Divergence, ReplayReport
from callboard.testing.replaying.run import replay
from callboard.testing.scripted import Reply, ScriptedModel, call

__all__ = [
    "Divergence",
    "IndexedStoreConformance",
    "ReplayReport",
    "Reply",
    "ScriptedModel",
    "StoreConformance",
    "call",
    "crash_test",
    "replay",
]
