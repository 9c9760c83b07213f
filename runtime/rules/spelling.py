"""Finds the rules that name no tool, so that a misspelt one does not silently do nothing."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache

from callboard.messages.errors import invalid_argument
from callboard.rules.rule import SUBJECTS, Rules, parsed
from callboard.tools.function import Tool

_BUILT_IN = (*SUBJECTS, "input_command", "kill_command", "skill", "ask_user", "subagent")

logger = logging.getLogger("callboard")


def check(
    own: Rules, shared: Rules, tools: Iterable[Mapping[str, Tool]], servers: Collection[str]
) -> None:
    """A rule that sessions share may be for another's tools, so only a near miss is refused."""
    names, waiting = {*_BUILT_IN}, list(tools)
    for each in waiting:
        names.update(each)
        waiting += (t.child_settings["tools"] for t in each.values() if "tools" in t.child_settings)
    every = own + shared
    for rule in map(parsed, (*every.deny, *every.ask, *every.allow)):
        if any(map(rule.names, names)) or any(_may_be_of(s, rule.tool) for s in servers):
            continue
        known = [*names, *(f"mcp__{server}__*" for server in servers)]
        near = difflib.get_close_matches(rule.tool.lower(), known, 1, 0.85)
        text = f"The rule {rule.text} names no tool of this session."
        if near or rule.text in (*own.deny, *own.ask, *own.allow):
            raise invalid_argument(f"{text} Did you mean {near[0]}?" if near else text)
        warn_once(text)


def _may_be_of(server: str, name: str) -> bool:
    """A server's tools come and go, so only the server's part of the name can be checked."""
    prefix = f"mcp__{server}__"
    return fnmatchcase(name[: len(prefix)], prefix.replace(".", "?")) or (
        "*" in name and prefix.startswith(name.partition("*")[0])
    )


@lru_cache(maxsize=256)
def warn_once(text: str) -> None:
    logger.warning("%s", text)
