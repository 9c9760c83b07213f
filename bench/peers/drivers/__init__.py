"""One driver a peer, and what they are all given.

A driver's `host(url, data)` is an async context manager that yields a `Converse`. That opens one
session, runs a turn for each prompt, and after each yields how many text deltas it read.
"""

import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable

Converse = Callable[[str, Iterable[str]], AsyncIterator[int]]

MODEL, KEY, INSTRUCTIONS = "gpt-4o", "none", "Call echo, then answer."
STORE = os.environ.get("BENCH_STORE")  # a PostgreSQL URL, for the drivers that take one

echoed: Counter[str] = Counter()


async def echo(text: str) -> str:
    """Return the text."""
    echoed[text] += 1
    return text
