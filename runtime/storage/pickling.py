"""Pickles of data alone. Reading one imports nothing, and builds only states and messages.

A transcript has many objects of a few classes. They are stored empty, and then a table for each
class gives their fields. That is several times quicker than to fill them one by one.
"""

from __future__ import annotations

import copyreg
import io
import pickle
import sys
from array import array
from collections import defaultdict
from operator import attrgetter
from typing import Any, get_args

from attrs import fields_dict

from callboard.messages.conversation import CallResult, Message, Text, Thinking, ToolCall

_IN_TABLES = (*get_args(Message), Text, Thinking, ToolCall, CallResult)
_DATA_MODULES = ("callboard.actors.state.", "callboard.messages.")  # which do no I/O
_OTHER_DATA = {("array", "array"), ("callboard.actors.ports", "Earlier")}


def dumps(value: object) -> bytes:
    def empty(each: object) -> Any:
        unfilled[type(each)].append(each)
        return copyreg.__newobj__, (type(each),)  # type: ignore[attr-defined]

    unfilled = defaultdict[Any, list[object]](list)
    pickler = pickle.Pickler(file := io.BytesIO(), protocol=5)
    pickler.dispatch_table = {
        **dict.fromkeys(_IN_TABLES, empty),
        array: lambda rows: (array, (rows.typecode, rows.tobytes())),
    }
    pickler.dump(value)
    while unfilled:
        kind, rows = unfilled.popitem()
        pickler.dump((rows, {name: [*map(attrgetter(name), rows)] for name in fields_dict(kind)}))
    pickler.dump(None)
    return file.getvalue()


def loads(data: bytes) -> object:
    unpickler = _Unpickler(io.BytesIO(data))
    value = unpickler.load()
    for rows, columns in iter(unpickler.load, None):
        for name, column in columns.items():
            for row, field in zip(rows, column, strict=True):
                object.__setattr__(row, name, field)
    return value


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if module.startswith(_DATA_MODULES) or (module, name) in _OTHER_DATA:
            found = vars(sys.modules[module]).get(name)
            if isinstance(found, type) and found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is not data")
