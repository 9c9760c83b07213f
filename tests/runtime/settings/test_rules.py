"""Each setting lasts across a restart in the way that its rule says."""

import pytest

from callboard import Budget, Limits, ModelSettings, Overrides, Rules, tool
from callboard.api.session import opened
from callboard.sandbox import NoSandbox
from callboard.settings.settings import RULES, Logged, checked, logged_as
from callboard.testing import ScriptedModel
from tests.support import echo, fails


async def summarize(request):
    return "Short."


class OwnLauncher(NoSandbox):
    pass


# A value for the session, and another for the Harness. None leaves the Harness with its default.
VALUES = {
    "permission": ("allow", "read_only"),
    "rules": (Rules(deny=["edit"]), Rules(ask=["write"])),
    "model_settings": (ModelSettings(top_p=0.5), ModelSettings(thinking="low")),
    "limits": (Limits(max_steps=7), Limits(max_steps=8)),
    "auto_name": (False, True),
    "agents_md": (False, True),
    "skills": (False, True),
    "snapshots": (False, True),
    "instructions": ("Its own.", "The Harness's."),
    "turn_budget": (Budget(steps=7), Budget(steps=8)),
    "session_budget": (Budget(tokens=700), Budget(tokens=800)),
    "tools": ([tool(lambda: "own", name="echo")], [echo]),
    "deps": ("its own", "the Harness's"),
    "env": ({"WHOSE": "own"}, {"WHOSE": "harness"}),
    "headers": ({"openai": {"X-Team": "7"}}, None),
    "summarizer": (summarize, None),
    "launcher": (OwnLauncher(), NoSandbox()),
}


@pytest.fixture
def restarted(host, work):
    """Creates the session "s", and returns a second Harness, which has `later` as its defaults."""

    async def restart(own, later):
        first = await host(ScriptedModel())
        await first.create_session(id="s", work_dir=work, **own)
        await first.close()
        given = {name: value for name, value in later.items() if value is not None}
        return await host(ScriptedModel(default="ok"), **given)

    return restart


async def has(session, name, value):
    settings = (await opened(session).config()).settings
    return getattr(settings, name) == checked({name: value})[name]


def test_overrides_and_rules_name_the_same_settings():
    assert Overrides.__annotations__.keys() == RULES.keys()


def test_every_setting_with_a_general_rule_has_values_here():
    assert VALUES.keys() == RULES.keys() - {*logged_as(Logged.OTHERWISE)}


@pytest.mark.parametrize("name", logged_as(Logged.CHOICE) + logged_as(Logged.FIELD))
async def test_a_choice_or_a_field_comes_back_from_the_log(restarted, name):
    own, harnesss = VALUES[name]
    harness = await restarted({name: own}, {name: harnesss})
    assert await has(await harness.resume_session("s"), name, own)


@pytest.mark.parametrize("name", logged_as(Logged.CHOICE))
async def test_a_choice_that_was_not_made_follows_the_harness(restarted, name):
    _, harnesss = VALUES[name]
    harness = await restarted({}, {name: harnesss})
    assert await has(await harness.resume_session("s"), name, harnesss)


@pytest.mark.parametrize("name", logged_as(Logged.GUARD))
async def test_a_guard_stops_all_work_until_the_setting_is_given_again(restarted, name):
    own, harnesss = VALUES[name]
    harness = await restarted({name: own}, {name: harnesss})
    with fails("session.incomplete", f"own {name},"):
        await (await harness.resume_session("s")).run("Go.")
    session = await harness.resume_session("s", **{name: own})
    assert (await session.run("Go.")).text == "ok"
    assert await has(session, name, own)
