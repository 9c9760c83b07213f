"""What a user's type checker must infer. `make lint` checks this file, and nothing runs it."""

from typing import assert_type

from callboard import Session, ToolContext, sync


async def used(session: Session, context: ToolContext[bytes]) -> None:
    assert_type((await session.run("go", output_type=list[int])).output, list[int] | None)
    assert_type(context.deps, bytes)


def used_without_await(harness: sync.Harness) -> None:
    session = assert_type(harness.create_session(id="s"), sync.Session)
    assert_type(session.run("go", output_type=int).output, int | None)
    assert_type(session.interrupt(), bool)
