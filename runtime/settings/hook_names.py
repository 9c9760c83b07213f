"""The names under which a log remembers the Harness's hooks, so that no host runs without one."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from attrs import frozen

from callboard.hooks import Hook

_GUARD = "hook:"


@frozen
class HookNames:
    present: tuple[str, ...] = ()
    retired: frozenset[str] = frozenset()
    mark: str | None = None  # a name that only this host has, and gives only to its new sessions

    @classmethod
    def of(cls, hooks: Iterable[Hook]) -> HookNames:
        present, retired, seen = [], set(), Counter[str]()
        for hook in hooks:
            points = hook.before_model, hook.after_model, hook.before_tool, hook.after_tool
            if not (functions := [function for function in points if function]):
                retired.add(hook.name or "")
                continue
            name = hook.name or "+".join(dict.fromkeys(map(_name_of, functions)))
            seen[name] += 1
            present.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
        return cls(tuple(present), frozenset(retired))

    def missing(self, guards: Sequence[str]) -> list[str]:
        return [name for name in self._others(guards) if name != self.mark]

    def guards(self, before: Sequence[str]) -> tuple[str, ...]:
        return tuple(_GUARD + name for name in (*self.present, *self._others(before)))

    def first_guards(self) -> tuple[str, ...]:
        return self.guards([_GUARD + self.mark] if self.mark else ())

    def _others(self, guards: Sequence[str]) -> list[str]:
        logged = (guard.removeprefix(_GUARD) for guard in guards if guard.startswith(_GUARD))
        return [name for name in logged if name not in self.present and name not in self.retired]


def _name_of(function: Callable[..., Any]) -> str:
    inner = getattr(function, "func", function)  # of a partial
    name: str = getattr(inner, "__name__", type(inner).__name__)
    if name != "<lambda>":
        return name
    code = inner.__code__  # all lambdas have one name, so tell them apart by the words in them
    words = (*code.co_names, *(each for each in code.co_consts if isinstance(each, str)))
    return f"lambda_{zlib.crc32(ascii(words).encode()):08x}"
