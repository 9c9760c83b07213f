"""The store Protocol and its vocabulary, for hosts that bring a store of their own."""

from callboard.actors.ports import (
    Batch,
    Copy,
    Create,
    ImageKey,
    Listing,
    Log,
    LogStore,
    OpenLog,
    Page,
    Reopen,
)
from callboard.storage.describing import session_info
from callboard.storage.records import events_in

__all__ = [
    "Batch",
    "Copy",
    "Create",
    "ImageKey",
    "Listing",
    "Log",
    "LogStore",
    "OpenLog",
    "Page",
    "Reopen",
    "events_in",
    "session_info",
]
