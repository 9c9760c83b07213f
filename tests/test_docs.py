"""The docs are true: their programs print what they show, and their links lead somewhere."""

import os
import re
import sys

import attrs
import pytest

from callboard import Harness, HostLimits, Limits, Session
from callboard.messages.codec import PAYLOADS
from tests.support import ROOT
from tests.support.docs import EXAMPLES, FENCED, PAGES, name_of, programs_in
from tests.support.model_server import Say, history, texts
from tests.support.terminal import execute


def quoting_the_tool(sentence):
    """A reply that holds the last tool result, so that the output shows whether the tool ran."""
    return lambda body: Say(sentence.format(*texts(history(body)[-1]["content"])))


LOOKUP = Say(calls=[("lookup", {"order_id": "7"})])
REFUND = Say(calls=[("refund", {"order_id": "7", "euros": 5})])

# The model server's replies, for the programs that use a configured model and not a scripted one.
REPLIES = {
    "README.md": [LOOKUP, quoting_the_tool("Order 7 is {}.")],
    "docs/how-to/editors.md": ["Lisbon"],
    "docs/how-to/models.md": ["Lisbon"],
    "examples/order_support.py": [LOOKUP, REFUND, quoting_the_tool("It is at customs. I {}.")],
}


WITH_PROGRAMS = [
    pytest.param(
        path, marks=[] if path.name in ("README.md", "tutorial.md") else [pytest.mark.slow]
    )
    for path in (*PAGES, *EXAMPLES)
    if programs_in(path)
]


@pytest.mark.parametrize("path", WITH_PROGRAMS, ids=name_of)
async def test_each_program_prints_the_output_that_is_shown(path, server, work, request):
    """A page's programs run in order in one folder, as they would for a reader."""
    server.script(*REPLIES.get(name_of(path), ()))
    env = os.environ | {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "key"}
    for program in programs_in(path):
        place = f"{name_of(path)}:{program.line}"
        assert program.output, f"{place} does not show its output"
        if "DATABASE_URL" in program.code:
            env["DATABASE_URL"] = request.getfixturevalue("url")
        (work / "program.py").write_text(program.code)
        done = await execute(sys.executable, "program.py", cwd=work, env=env)
        assert (done.code, done.err) == (0, ""), place
        assert done.out.splitlines() == program.output.splitlines(), place


MODELS_FILES = [
    pytest.param(block["text"], id=name_of(page))
    for page in PAGES
    for block in FENCED.finditer(page.read_text())
    if block["language"] == "jsonc"
]


@pytest.mark.parametrize("text", MODELS_FILES)
async def test_a_models_file_in_the_docs_loads(text, home, host):
    (home / "models.json").write_text(text)
    assert await (await host()).available_models()


def prose_of(page):
    return FENCED.sub("", page.read_text())


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def relative_links_of(page):
    """Yields each as the file that it names and its anchor, which may be empty."""
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_every_relative_link_and_anchor_resolves(page):
    broken = [
        (target, anchor)
        for target, anchor in relative_links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {target for target, _ in relative_links_of(readme)}


def test_the_reference_names_every_method_event_field_and_limit():
    api, events, limits = (
        (ROOT / f"docs/reference/{name}.md").read_text() for name in ("api", "events", "limits")
    )
    methods = [
        name
        for kind in (Harness, Session)
        for name in dir(kind)
        if not name.startswith("_") and callable(getattr(kind, name))
    ]
    assert [name for name in methods if f"`{name}(" not in api] == []
    for name, payload in PAYLOADS.items():
        [row] = [line for line in events.splitlines() if line.startswith(f"| `{name}` ")]
        assert [f.name for f in attrs.fields(payload) if f"`{f.name}`" not in row] == []
    for name, default in (attrs.asdict(Limits()) | attrs.asdict(HostLimits())).items():
        shown = f"`{default}`" if isinstance(default, str) else default and format(default, ",")
        assert f"| `{name}` | {shown} |" in limits


def test_nothing_tells_a_user_to_install_the_name_that_is_not_ours():
    sources = [*PAGES, *ROOT.glob("runtime/**/*.py"), *EXAMPLES]
    by_name = re.compile(r"(install|add)\s+['\"]?callboard")
    assert [path.name for path in sources if by_name.search(path.read_text())] == []
