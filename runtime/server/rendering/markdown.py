"""A model's Markdown as nodes. HTML stays text, and a picture is a link, so none is fetched."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from callboard.server.rendering.code import code_block
from callboard.server.rendering.nodes import Node, element

MAX_CHARS = 200_000  # a longer text is shown as it is
MAX_INLINE = 10_000  # and so is a longer paragraph
MAX_DEPTH = 16  # or a text with more quotes and lists inside each other
MAX_TOKENS = 30_000
SECONDS = 1.0  # of processor time for one text, after which the rest is left plain
_SHORT = 2_000  # characters of a draft, past which it is rendered less often

_AS_TYPED = re.compile(
    r"""__+                                  # __init__.py
    | \*\*/\*+(?=[\w.]) | (?<=/)\*+(?=[/.]\S)  # tests/**/*.py
    | (?<!\*)\*(?=\.\w)                      # *.py
    | (?<=[A-Za-z0-9])\*+(?=[A-Za-z0-9])     # 2*3*4
    | (?<=\w)\\(?=\.[A-Za-z])                # C:\me\.config
    | \\\(.{1,300}?\\\) | \\\[\s[\s\S]{1,1000}?\\\]  # LaTeX
    """,
    re.VERBOSE,
)
_URL = re.compile(
    r"(https?://[^\s<>\"(]{1,500}\([\w%-]{1,80}\)(?![\w/#?&-])"  # /wiki/Python_(language)
    r"|https?://[^\s<>\"]{0,500}[^\s<>\".,;:!?)\]'])"
)
_BREAK = re.compile(r"<br ?/?>")  # a table's cell has no other way to begin a line
_TASKS = {"[ ] ": "☐ ", "[x] ": "☑ ", "[X] ": "☑ "}
_ALERT = re.compile(r"\[!(NOTE|TIP|IMPORTANT|WARNING|CAUTION)\]")
_LINKED = re.compile(r"https?://|mailto:", re.IGNORECASE)
_HEADINGS = {"h1": "h2", "h2": "h3", "h3": "h4", "h4": "h5", "h5": "h6"}  # the page has the h1


class _TooMuch(Exception):
    pass


def _as_typed(state: StateInline, silent: bool) -> bool:
    """Paths, globs and formulas have no emphasis and no escapes."""
    if not (found := _AS_TYPED.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def _within_bounds(state: Any, *_: object) -> bool:
    """A rule that matches nothing. Left alone, the parser would drop what is nested too deep."""
    is_late = time.thread_time() > state.env["deadline"]
    if is_late or state.level > MAX_DEPTH or len(state.tokens) > MAX_TOKENS:
        raise _TooMuch
    return False


def _parser() -> MarkdownIt:
    """With no references, nothing is hidden, and no block depends on a later one."""
    parser = MarkdownIt("js-default").disable("reference")
    parser.block.ruler.before("table", "bounds", _within_bounds, {"alt": ["blockquote"]})
    parser.inline.ruler.before("newline", "bounds", _within_bounds)
    parser.inline.ruler.before("escape", "as_typed", _as_typed)
    return parser


_BLOCKS, _INLINE = _parser().disable("inline"), _parser()


def render(text: str) -> list[Node]:
    return _parse(text)[0]


def _parse(text: str) -> tuple[list[Node], list[int]]:
    """The blocks, and the line at which each begins."""
    env = {"deadline": time.thread_time() + SECONDS}
    try:
        if len(text) > MAX_CHARS:
            raise _TooMuch
        tokens = _BLOCKS.parse(text, env)
        if len(tokens) > MAX_TOKENS:
            raise _TooMuch
    except _TooMuch:
        return [element("p", text)], [0]
    return _tree(tokens, env), [each.map[0] for each in tokens if each.map and not each.level]


def _tree(tokens: Sequence[Token], env: dict[str, float]) -> list[Node]:
    stack: list[list[Any]] = [[]]
    for token in tokens:
        if token.hidden:  # the paragraphs of a tight list
            continue
        if token.nesting > 0:
            if len(stack) > 2 * MAX_DEPTH:
                raise _TooMuch
            stack[-1].append(opened := _opened(token))
            stack.append(opened)
        elif token.nesting < 0:
            stack.pop()
        else:
            _read_github_marks(token, stack)
            stack[-1] += _leaf(token, env, in_link=any(each[0] == "a" for each in stack[1:]))
    return stack[0]


def _read_github_marks(token: Token, stack: list[list[Any]]) -> None:
    """Task lists and alerts, which models write and the parser does not know."""
    if token.type != "inline":
        return
    text, around = token.content, [each[0] for each in stack[1:][-2:]]
    if "li" in around and text[:4] in _TASKS:
        token.content = _TASKS[text[:4]] + text[4:]
    elif "blockquote" in around and (alert := _ALERT.match(text)):
        token.content = f"**{alert[1].title()}**{text[alert.end() :]}"
    elif "tr" in around:
        parts = text.split("`")  # every other part is code
        token.content = "`".join(p if n % 2 else _BREAK.sub("\n", p) for n, p in enumerate(parts))


def _opened(token: Token) -> list[Any]:
    if token.tag == "a":
        return _link(str(token.attrs["href"]))
    opened = element(_HEADINGS.get(token.tag, token.tag))
    if "start" in token.attrs:
        opened[1]["start"] = token.attrs["start"]
    if "style" in token.attrs:
        opened[1]["class"] = str(token.attrs["style"]).removeprefix("text-align:")
    return opened


def _leaf(token: Token, env: dict[str, float], *, in_link: bool) -> list[Node]:
    match token.type:
        case "inline":
            return _inline(token.content, env)
        case "fence" | "code_block":
            language = "".join(token.info.split()[:1])
            return [code_block(token.content.removesuffix("\n"), language, env["deadline"])]
        case "code_inline":
            return [element("code", token.content)]
        case "softbreak" | "hardbreak":
            return ["\n"]
        case "hr":
            return [element("hr")]
        case "image":
            label = f"Picture: {token.content or 'untitled'}"
            return [label if in_link else _link(str(token.attrs["src"]), label)]
    parts = [token.content] if in_link else _URL.split(token.content)
    return [_link(part, part) if n % 2 else part for n, part in enumerate(parts) if part]


def _inline(text: str, env: dict[str, float]) -> list[Node]:
    if len(text) > MAX_INLINE:
        return [text]
    try:
        return _tree(_INLINE.parseInline(text, env)[0].children or (), env)
    except _TooMuch:
        return [text]


def _link(address: str, *children: Node) -> list[Any]:
    if _LINKED.match(address):
        return element("a", *children, href=address)
    return element("span", *children, title=address)


class Draft:
    """A text that is still being written, rendered in time that is linear in its length.

    Blocks before the last two are final. The rest is rendered again only once it has grown by a
    share of its length, and until then a page shows the new characters as they are.
    """

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._rendered = self._kept = 0
        self.size = 0  # of the part that is not final

    def add(self, text: str) -> bool:
        """Return whether it is time to call `render`."""
        self._pieces.append(text)
        self.size += len(text)
        share = 16 if self._rendered < _SHORT else 3
        return self._rendered <= MAX_CHARS and self.size - self._rendered > self._rendered // share

    def render(self) -> tuple[int, list[Node]]:
        """How many of the earlier nodes stay, and those that follow them."""
        text, keep = "".join(self._pieces), self._kept
        nodes, starts = _parse(text)
        if len(starts) > 2:  # half a line may look like a new block, and then join the one before
            text = re.split(r"\r\n?|\n", text, maxsplit=starts[-2])[-1]
            self._kept += len(starts) - 2
        self._pieces = [text]
        self.size = self._rendered = len(text)
        return keep, nodes
