"""Reads a shell command with tree-sitter-bash, in two ways. It blocks.

For allow rules, a command is *plain* if it is only programs with fixed words, joined by `&&`, `||`,
`;`, `|` or new lines. The grammar and bash disagree in corners, so each piece of a plain command,
and the space between the pieces, must also have a form that bash and sh can read in only one way.

For deny and ask rules, it finds every program that the command names, at any depth.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from attrs import Factory, define

from callboard.rules import programs
from callboard.rules.programs import Words

if TYPE_CHECKING:
    from tree_sitter import Language, Node

MAX_COMMAND_CHARS = 100_000
_MAX_PARTS = 500
_MAX_DEPTH = 8  # of commands that run commands
_JOINING = {"program", "list", "pipeline", "redirected_statement"}
_OPERATORS = {"&&", "||", ";", "|"}
_WORDS = {"command_name", "word", "number", "raw_string", "string", "concatenation"}
_PLAIN_WORD = re.compile(
    r"""(?:[\w@%+=:,./^-]|(?<=[\w^])~|'[^']*'|"(?:[^"$`\\]|\\[^\n$`]|\$(?="))*+")++"""
)
_FIXED_WORD = re.compile(
    r"""(?:[^\s'"\\$`*?\[{]|\{\}|\\.|'[^']*'|"(?:[^"$`\\]|\\[^\n$`]|\$(?="))*+")++"""
)
_GLOB = re.compile(r"(?=.*[*?])(?:[\w.~-]*/)*[\w.*?-]+")  # within one folder
_HARMLESS_REDIRECT = re.compile(r"[12]?>&[12]|(?:[12]?>>?|<) ?/dev/null")
# The grammar parts a word at a continued line, and drops an escaped space that begins one.
_MISREAD = re.compile(r"\S\\\n\S|\\[ \t]#")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


@define
class Reach:
    """All that a command is seen to run and to write."""

    commands: list[Words] = Factory(list)
    read: list[str] = Factory(list)  # by redirections, as is `written`
    written: list[str] = Factory(list)
    globs: list[str] = Factory(list)
    is_whole: bool = True  # else it may run what is not listed


def plain_commands(line: str) -> list[tuple[str, ...]] | None:
    """The words of each of its parts, or None if it is not plain."""
    if len(line) > MAX_COMMAND_CHARS or _CONTROL.search(line):
        return None
    source, root = line.encode(), _tree(line)
    if root.has_error:
        return None
    found: list[list[str]] = []
    end, is_open = 0, False  # whether a word here would belong to the last command
    for node, begins in _pieces(root):
        text, gap = _text(node), source[end : node.start_byte]
        end, is_open = node.end_byte, is_open and b"\n" not in gap
        if gap.strip(b" \t\n"):
            return None
        if node.type in _OPERATORS and text == node.type and is_open:
            is_open = False
        elif node.type == "file_redirect" and is_open and gap:
            if not _HARMLESS_REDIRECT.fullmatch(text):
                return None
        elif node.type not in _WORDS or not _PLAIN_WORD.fullmatch(text):
            return None
        elif begins and not is_open and "=" not in text:
            found.append(shlex.split(text))
            is_open = True
        elif is_open and gap and not begins:
            found[-1] += shlex.split(text)
        else:
            return None
    if source[end:].strip(b" \t\n") or len(found) > _MAX_PARTS:
        return None
    if any(map(programs.changes_the_shell, found)):
        return None
    return [tuple(words) for words in found] or None


def _pieces(root: Node) -> Iterator[tuple[Node, bool]]:
    """Words, operators and whatever else, in order. The flag marks the first of a command."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node.type in _JOINING:
            waiting += reversed(node.children)
        elif node.type == "command":
            yield from ((child, number == 0) for number, child in enumerate(node.children))
        else:
            yield node, False


def reach_of(line: str) -> Reach:
    reach = Reach()
    _add_script(reach, line, 0)
    return reach


def _add_script(reach: Reach, line: str, depth: int) -> None:
    if len(line) > MAX_COMMAND_CHARS:
        reach.is_whole = False
        return
    root = _tree(line)
    if root.has_error or _CONTROL.search(line) or _MISREAD.search(line):
        reach.is_whole = False
    found: list[list[str | None]] = []
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node.type == "command":
            named = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
            found.append(_values(named))
        elif node.type == "word" and _GLOB.fullmatch(_text(node)):
            reach.globs.append(_text(node))
        elif node.type == "file_redirect":
            target, *rest = _values(node.children_by_field_name("destination")) or [None]
            if target:
                (reach.written if ">" in _text(node) else reach.read).append(target)
            if found:  # the grammar takes the words after a redirection for more of its targets
                found[-1] += rest
        elif node.type == "heredoc_redirect" and found:
            found[-1] += _values(node.children_by_field_name("argument"))
        if _hides_a_command(node):
            reach.is_whole = False
        waiting += reversed(node.children)
    for words in found:
        _add_command(reach, tuple(words), depth)


def _add_command(reach: Reach, words: Words, depth: int) -> None:
    if depth > _MAX_DEPTH or len(reach.commands) > _MAX_PARTS or (words and words[0] is None):
        reach.is_whole = False
    elif words:
        reach.commands.append(words)
        if programs.name_of(words[0] or "") == "tee":
            reach.written += filter(None, words[1:])
        for inner in (*programs.run_by(words), programs.started_by(words)):
            if not inner:
                continue
            if len(reach.commands) > _MAX_PARTS:
                reach.is_whole = False
                break
            if isinstance(inner, str):
                _add_script(reach, inner, depth + 1)
            else:
                _add_command(reach, inner, depth + 1)


def _hides_a_command(node: Node) -> bool:
    """Whether this is a place where the grammar takes a command for text."""
    if node.type == "heredoc_redirect":
        parts = {child.type: child for child in node.children}
        start, body = parts.get("heredoc_start"), parts.get("heredoc_body")
        if not (start and body) or re.search(r"""['"\\]""", _text(start)):
            return False
        seen = sum(_text(child).count("$(") for child in body.children if "sub" in child.type)
        return "`" in _text(body) or _text(body).count("$(") > seen
    if node.type == "file_redirect":  # bash expands the word after >& twice
        return bool(re.match(r"\d*>&.*[$`]", _text(node), re.DOTALL))
    if node.type == "raw_string":  # and a subscript, wherever it takes this for a variable
        return bool(re.search(r"\w\[(\$\(|`)", _text(node)))
    if node.type == "command_substitution":
        return _text(node).startswith("`") and _text(node).count("`") > 2
    if node.type in ("word", "regex", "extglob_pattern"):
        return bool(re.search(r"`|[$<>]\(|\n", _text(node)))
    return False


def _values(nodes: list[Node]) -> list[str | None]:
    """The grammar splits some words, so those that touch are joined."""
    texts: list[str] = []
    end = -1
    for node in nodes:
        texts.append((texts.pop() if node.start_byte == end else "") + _text(node))
        end = node.end_byte
    return [shlex.split(text)[0] if _FIXED_WORD.fullmatch(text) else None for text in texts]


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _tree(line: str) -> Node:
    from tree_sitter import Parser

    return Parser(_bash()).parse(line.encode()).root_node


@cache
def _bash() -> Language:
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())
