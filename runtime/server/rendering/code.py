"""Highlights code. What is too large, or in another language, is shown plain.

A lexer's regular expressions hold the interpreter's lock, so a thread is no guard against a slow
one. Hence only common languages are highlighted, in pieces of bounded size, for a bounded time.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from functools import cache
from itertools import groupby

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Token, is_token_subtype

from callboard.server.rendering.nodes import Node, element, span

MAX_CHARS = 30_000
_TOO_WIDE = re.compile(r"^.{400}|(?<!\s)\s{120}", re.MULTILINE)  # C's lexer is slow on such a gap
PIECE = 3_000  # characters that a lexer sees at once

_LEXERS = {
    **{name: name for name in (
        "bash", "c", "cpp", "csharp", "css", "diff", "docker", "go", "html", "ini", "java",
        "javascript", "json", "kotlin", "lua", "make", "python", "ruby", "rust", "sql", "swift",
        "toml", "typescript", "xml", "yaml",
    )},
    "c++": "cpp", "cs": "csharp", "dockerfile": "docker", "js": "javascript", "jsx": "javascript",
    "makefile": "make", "patch": "diff", "py": "python", "rb": "ruby", "rs": "rust", "sh": "bash",
    "shell": "bash", "ts": "typescript", "tsx": "typescript", "yml": "yaml", "zsh": "bash",
}  # fmt: skip
_KINDS = {
    Token.Comment: "comment",
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.Name.Tag: "keyword",
    Token.String: "string",
    Token.Number: "number",
    Token.Name.Builtin: "number",
    Token.Name.Function: "name",
    Token.Name.Class: "name",
    Token.Name.Decorator: "name",
    Token.Name.Attribute: "name",
    Token.Generic.Inserted: "inserted",
    Token.Generic.Deleted: "deleted",
    Token.Generic.Subheading: "name",
}


def code_block(text: str, language: str, deadline: float) -> Node:
    """Highlighting stops once this thread has used the processor time `deadline`."""
    name = _LEXERS.get(language.lower())
    parts: list[Node] = [text]
    if name and len(text) <= MAX_CHARS and not _TOO_WIDE.search(text):
        runs = groupby(_tokens(_lexer(name), text, deadline), key=lambda token: token[0])
        joined = ((kind, "".join(piece for _, piece in run)) for kind, run in runs)
        parts = [span(kind, piece) if kind else piece for kind, piece in joined]
    return element("pre", element("code", *parts), language=language[:30])


def _tokens(lexer: Lexer, text: str, deadline: float) -> Iterator[tuple[str, str]]:
    """Each is cut from `text`, so that no lexer can change what is shown or copied."""
    done = 0
    while done < len(text) and time.thread_time() < deadline:
        end = _end_of_piece(text, done)
        for _, token, piece in lexer.get_tokens_unprocessed(text[done:end] + "\n"):
            piece = piece[: end - done]
            if not text.startswith(piece, done) or time.thread_time() > deadline:
                break
            kinds = (kind for parent, kind in _KINDS.items() if is_token_subtype(token, parent))
            yield next(kinds, ""), piece
            done += len(piece)
        yield "", text[done:end]
        done = end
    yield "", text[done:]


def _end_of_piece(text: str, start: int) -> int:
    """At blank lines if there are any, where a string or a comment is least likely to be open."""
    if len(text) - start <= PIECE:
        return len(text)
    found = (text.rfind(gap, start + PIECE // 4, start + PIECE) for gap in ("\n\n\n", "\n\n", "\n"))
    return next(place for place in found if place > 0) + 1


@cache
def _lexer(name: str) -> Lexer:
    return get_lexer_by_name(name)
