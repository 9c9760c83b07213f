"""Turns a session's events into the items that every front end draws."""

from callboard.view import items
from callboard.view.fold import View
from callboard.view.items import Item
from callboard.view.replay import Replay
from callboard.view.stalls import Stalls
from callboard.view.timeline import Timeline

__all__ = ["Item", "Replay", "Stalls", "Timeline", "View", "items"]
