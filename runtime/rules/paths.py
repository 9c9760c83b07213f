"""Matches a path with a rule: strictly to allow it, and loosely to deny it or ask about it."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from callboard.rules.rule import Rule
from callboard.tools.builtin.walk import compile_glob

_NOT_A_STAR = re.compile(r"[?\[\]\\]")  # these stand for themselves, as in app/[id]/page.tsx


def forms(folder: Path, name: str) -> tuple[str, str]:
    """The whole path as it is written, and the real one. This blocks."""
    path = folder / os.path.expanduser(name)
    return os.path.normpath(path), os.path.realpath(path)


def allows(rule: Rule, real: str, work_dir: Path) -> bool:
    """No wildcard reaches into .git, whose config and hooks decide what git runs."""
    pattern = rule.pattern or ""
    steps = real.removeprefix(str(work_dir)).lower().split("/")
    if ".git" in steps and ".git" not in pattern.split("/"):
        return False
    whole = _whole(pattern + "**" if pattern.endswith("/") else pattern, work_dir)
    return _matches(whole, real)


def catcher(rule: Rule, work_dir: Path) -> Callable[[str], bool]:
    """A name with no slash counts in any folder, and a folder stands for all in it. This blocks."""
    pattern = (rule.pattern or "").removesuffix("/**").rstrip("/") or "/"
    whole = _whole(pattern, work_dir)
    places = {whole, os.path.realpath(whole)}
    if "/" not in (rule.pattern or "").rstrip("/") or pattern.startswith("**/"):
        places |= {f"{folder}/**/{pattern}" for folder in (work_dir, os.path.realpath(work_dir))}
    folded = [_folded(each) for place in places for each in (place, f"{place.rstrip('/')}/**")]
    return lambda path: any(_matches(each, _folded(path)) for each in folded)


def narrow_rule(tool: str, real: str, work_dir: Path) -> str | None:
    """The rule that "always" offers: the files beside this one, or at the top only itself."""
    path = Path(real)
    if "*" in real or not path.is_relative_to(work_dir):
        return None
    path = path.relative_to(work_dir)
    if any(part.startswith((".", "~")) for part in path.parts) or not path.parent.name:
        return f"{tool}(./{path})"
    return f"{tool}({path.parent}/*)"


def _whole(pattern: str, work_dir: Path) -> str:
    return os.path.normpath(work_dir / os.path.expanduser(pattern))


def _folded(text: str) -> str:
    """Some file systems take these for the same name."""
    return unicodedata.normalize("NFC", text).lower()


def _matches(pattern: str, path: str) -> bool:
    return any(each.match(path) for each in _compiled(pattern))


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> tuple[re.Pattern[str], ...]:
    return tuple(compile_glob(_NOT_A_STAR.sub(r"\\\g<0>", pattern), braces=False))
