from callboard import Rules, coding_tools
from callboard.testing import ScriptedModel
from tests.support import fails


async def test_a_lockdown_of_an_open_session_is_not_silently_ignored(host, work):
    harness = await host(ScriptedModel(), tools=coding_tools())
    rules = Rules(allow=["exec_command(echo *)"])
    session = await harness.create_session(work_dir=work, permission="read_only", rules=rules)
    await harness.resume_session(session.id, permission="read_only", rules=rules)
    with fails("session.conflict", "other rules"):
        await harness.resume_session(session.id, permission="read_only")
