"""What `run`, `show` and `chat` all say about calls and notices, in text that is safe to print."""

from __future__ import annotations

import difflib
import json
import re

from rich.text import Text

from callboard import PendingApproval
from callboard.actors.state.tool_gate import BY_RULE
from callboard.messages.json_safe import JsonObject, clean
from callboard.view import Item, items

CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_WHY: dict[str | None, str] = {
    "threshold": ", which nearly fills the window",
    "overflow": ", which overflowed the window",
}
_CANCELLED = {
    "interrupted": "interrupted before it finished",
    "resume-recovery": "cut off before it gave a result, so it may or may not have run",
    "denied": "not run, because it was refused",
    "expired": "given up, because nobody answered in time",
    "read-only": "not run, because the session is read-only",
    "request-failed": "dropped, because the model's reply failed",
}


def printable(text: str) -> str:
    """Show control characters as escapes, so that no model or tool can drive the terminal."""
    text = clean(text).replace("\r\n", "\n")
    return CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def styled(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def one_line(text: str, width: int) -> str:
    text = printable(" ".join(text.split()))
    return text if len(text) <= width else text[: width - 1] + "…"


def summary(name: str, arguments: JsonObject) -> str:
    main = next((arguments[k] for k in ("cmd", "file_path", "pattern") if k in arguments), None)
    return one_line(f"{name} {main or json.dumps(arguments, ensure_ascii=False)}", 160)


def preview(call: PendingApproval) -> Text:
    """All of a call, for someone who must approve it."""
    arguments = dict(call.input)
    changes = take_diff(call.tool_name, arguments, call.replaces)
    lines = [styled(call.tool_name, "bold")]
    if call.reason:
        lines.append(styled(f"  {call.reason}", "yellow"))
    for name, value in arguments.items():
        shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        lines.append(styled(f"  {name}: {shown}"))
    lines += changes
    if call.suggested_rules:
        lines.append(styled(f"  Always allows: {', '.join(call.suggested_rules)}", "dim"))
    return Text("\n").join(lines)


def take_diff(name: str, arguments: dict[str, object], replaces: str | None = None) -> list[Text]:
    """What an edit or a write changes. The arguments that this stands for are removed."""
    diff: list[str] = []
    if name == "edit":
        diff = _diff(*(str(arguments.pop(k, "")) for k in ("old_string", "new_string")))
    elif name == "write":
        content = str(arguments.pop("content", "")).removesuffix("\n")
        added = [f"+{line}" for line in content.split("\n")]
        diff = _diff(replaces.removesuffix("\n"), content) if replaces else added
    return [styled(f"  {line}", {"+": "green", "-": "red"}.get(line[0], "dim")) for line in diff]


def _diff(before: str, after: str) -> list[str]:
    return list(difflib.unified_diff(before.split("\n"), after.split("\n"), lineterm=""))[3:]


def result_line(result: items.ToolCall, *, output_shown: bool) -> Text:
    """How a call ended."""
    if result.state == "cancelled":
        reason = result.reason or ""
        if reason == "denied" and result.output.startswith(BY_RULE):
            rest = result.output.removeprefix(BY_RULE).removesuffix(".")
            return styled(f"  ✗ not run, because the rule {rest}", "yellow")
        return styled(f"  ✗ {_CANCELLED.get(reason, reason)}", "yellow")
    lines = result.output.splitlines() or [""]
    if output_shown or len(lines) == 1:
        said = lines[-1]
    elif result.state == "completed":
        said = f"{len(lines):,} lines"
    else:
        said = " ".join(lines[-3:])
    failed = result.state != "completed"
    return Text(f"  {'✗' if failed else '✓'} {one_line(said, 200)}", "red" if failed else "dim")


def typed(prompt: items.UserMessage) -> str:
    mark = "[scheduled] " if prompt.source == "schedule" else ""
    return mark + prompt.text + " [image]" * len(prompt.images)


def notice(item: Item) -> Text | None:
    """What to say about an item that is neither the user's words nor the model's."""
    match item:
        case items.Notice(kind="task" | "schedule"):
            return styled(f"◆ {one_line(item.text, 200)}", "magenta")
        case items.Notice(kind="subagent" | "forked" | "agent" | "paused" | "resumed" | "released"):
            return styled(f"◆ {item.text}", "magenta")
        case items.Notice(kind="rewound"):
            return styled(f"◆ {item.text}", "magenta")
        case items.Notice(kind="external" | "quarantined"):
            return styled(f"◆ {item.text}", "yellow")
        case items.Question(state="pending", request=asked):
            options = f" ({' / '.join(asked.options)})" if asked.options else ""
            return styled(f"? {asked.question}{options}", "yellow")
        case items.Notice(kind="rejected"):
            return styled(f"◆ The reply was sent back: {one_line(item.detail, 200)}", "yellow")
        case items.Notice(kind="limit"):
            return styled(item.text, "yellow")
        case items.Notice(kind="command", level="info"):
            return styled(item.text, "dim")
        case items.Notice(kind="command", level=level):
            return styled(f"{level}: {item.text}", "red" if level == "error" else "yellow")
        case items.Retry(delay=delay):
            return styled(f"{item.message} Starting the reply again in {delay:.1f} s.", "yellow")
        case items.Compaction(state="running"):
            return styled(f"◆ Compacting the history{_WHY.get(item.reason, '')}…", "magenta")
        case items.Compaction(state="done"):
            left = "" if item.tokens_after is None else f" to {item.tokens_after:,}"
            return styled(f"◆ Compacted {item.tokens_before:,} tokens{left}.", "magenta")
        case items.Compaction():
            why = item.error.message if item.error else "The history is as it was."
            return styled(f"◆ Compaction {item.state}. {why}", "yellow")
    return None
