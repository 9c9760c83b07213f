"""How a session's Standing is kept in the database.

What changes with each turn is in the session's row. Its *labels*, which are long and seldom change,
are in a row of their own with the words to search, and are sent only when they do change.
"""

from __future__ import annotations

from operator import attrgetter

from callboard.actors.ports import Standing
from callboard.messages.json_safe import from_json, to_json
from callboard.messages.values import State
from callboard.storage.describing import words

WORD_CHARS = 32  # of each word are indexed
SEARCHED_WORDS = 8  # of a query are looked up in the index

# The types of what `as_record` gives, for json_to_record.
RECORD = "state text, carrier text, busy boolean, wake_at float8, labels text, words text[]"

_labels = attrgetter("agent", "name", "first_prompt", "work_dir", "has_subagents")


def as_record(standing: Standing | None, stored: Standing | None = None) -> dict[str, object]:
    """With no standing, the state is null. `stored` is the one that the database has."""
    if standing is None:
        return {"busy": False}
    record: dict[str, object] = {
        "state": standing.state,
        "carrier": standing.carrier,
        "busy": standing.is_busy,
        "wake_at": standing.wake_at,
    }
    if stored is None or _labels(stored) != _labels(standing):
        record["labels"] = to_json(_labels(standing)).decode()  # as JSON, since text has no NUL
        record["words"] = _indexed(f"{standing.name or ''} {standing.first_prompt}")
    return record


def from_row(
    state: State, carrier: str | None, busy: bool, wake_at: float | None, labels: str
) -> Standing:
    agent, name, first_prompt, work_dir, has_subagents = from_json(labels)
    return Standing(
        state=state,
        agent=agent,
        carrier=carrier,
        is_busy=busy,
        wake_at=wake_at,
        name=name,
        first_prompt=first_prompt,
        work_dir=work_dir,
        has_subagents=has_subagents,
    )


def store_labels(source: str) -> str:
    """The SQL that keeps the labels of the rows in `source`, which have a `key` and a RECORD."""
    return f"""
    INSERT INTO callboard_labels AS l
    SELECT key, labels, array_to_tsvector(words) FROM {source} WHERE labels IS NOT NULL
    ON CONFLICT (session) DO UPDATE SET labels = excluded.labels, words = excluded.words
    WHERE l.labels <> excluded.labels
    """


def start_of_labels(agent: str) -> str:
    """How the labels of that agent's sessions begin."""
    return f"[{to_json(agent).decode()},"


def as_search(query: str) -> str:
    """A tsquery that finds at least what `matches` does. A word has nothing that needs escaping."""
    longest = sorted(_indexed(query), key=len)[-SEARCHED_WORDS:]
    return " & ".join(f"'{word}':*" for word in longest)


def _indexed(text: str) -> list[str]:
    return list({word[:WORD_CHARS] for word in words(text)})
