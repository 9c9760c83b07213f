"""Test an agent with no network (`ScriptedModel`), or a store of your own (`StoreConformance`)."""

from callboard.testing.conformance import IndexedStoreConformance, StoreConformance
from callboard.testing.crashes.search import crash_test
from callboard.testing.scripted import Reply, ScriptedModel, call

__all__ = [
    "IndexedStoreConformance",
    "Reply",
    "ScriptedModel",
    "StoreConformance",
    "call",
    "crash_test",
]
