"""Reads rules.json, in the home folder. No file in a work folder can allow anything."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from attrs import fields_dict, frozen

from callboard.messages.errors import CallboardError
from callboard.providers.config import json_file
from callboard.rules.rule import Rules
from callboard.rules.spelling import warn_once


@frozen
class HomeRules:
    rules: Rules = Rules()
    places: tuple[Path, ...] = ()  # the file's own, and that of a file which it links to

    def for_session(self, work_dir: Path, for_tenant: bool) -> Rules:
        if not self.rules.allow:
            return self.rules
        if any(place.is_relative_to(work_dir) for place in self.places):
            warn_once(f"{self.places[0]} allows nothing in {work_dir}, since it is in that folder.")
        elif not for_tenant:
            return self.rules
        return Rules(ask=self.rules.ask, deny=self.rules.deny)


def read(home: Path) -> HomeRules:
    """This blocks."""
    path = home / "rules.json"
    written = json_file.load(path, dict[str, Any])
    if unknown := written.keys() - {*fields_dict(Rules), "$schema"}:
        raise json_file.invalid(path, f"{min(unknown)[:80]!r} is not allow, ask or deny")
    try:
        rules = Rules(*(written.get(kind) or () for kind in fields_dict(Rules)))
    except CallboardError as error:
        raise json_file.invalid(path, error.message) from None
    return HomeRules(rules, (home.resolve() / path.name, path.resolve()))
