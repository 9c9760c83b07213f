"""Test your own agents with no network, on a model that plays a script; and your own store."""

from callboard.testing.conformance import StoreConformance
from callboard.testing.scripted import Reply, ScriptedModel, call

__all__ = ["Reply", "ScriptedModel", "StoreConformance", "call"]
