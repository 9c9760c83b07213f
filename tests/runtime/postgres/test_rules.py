from callboard import Rules, coding_tools
from callboard.testing import ScriptedModel, call
from tests.support import logged, payloads


async def test_always_through_a_replica_that_is_not_the_owner(host, url, work):
    steps = (call("exec_command", cmd=cmd) for cmd in ("echo a", "echo b", "rm c"))
    model = ScriptedModel(*steps, "Done.")
    owner, other = [
        await host(model, store=url, tools=coding_tools(), permission="ask") for _ in "ab"
    ]
    rules = Rules(deny=["exec_command(rm *)"])
    await (await owner.create_session(id="s", work_dir=work, rules=rules)).prompt("Go.")
    [asked] = payloads(await logged(other, "s", "approval.requested"), "approval.requested")
    session = await other.resume_session("s", rules=rules)
    await session.resolve_approval(asked.tool_use_id, True, always=True)
    history = await logged(other, "s", "turn.ended")
    decided = payloads(history, "tool.started") + payloads(history, "tool.cancelled")
    assert [each.rule for each in decided] == [*asked.suggested_rules * 2, *rules.deny]
