"""Markdown, code and diffs as the server renders them for a page."""

import pytest

from callboard.server.rendering import diffs, markdown


def text_of(nodes):
    return "".join(node if isinstance(node, str) else text_of(node[2:]) for node in nodes)


def elements(nodes):
    for node in nodes:
        if not isinstance(node, str):
            yield node
            yield from elements(node[2:])


def of_class(nodes, kind):
    return [text_of([node]) for node in elements(nodes) if node[1].get("class") == kind]


@pytest.mark.parametrize(
    "typed",
    [
        "__init__.py and __main__.py",
        "tests/**/*.py and src/**/*.js, or **/*.md and **/*.txt",
        "*.py, a/*.c and b/*.h",
        r"C:\Users\me\.config",
        r"\(a *b* \{c\}\) and \[ x \, y \]",
        "2*3*4 and 2**3**4",
        "<b onclick=x>a</b> <script>1</script>",
        "[a]: https://example.org/hidden",
        "[a](javascript:alert(1))",
        "> " * 40 + "deep",
        "[" * 9_000,
        "*a " * 70_000,
    ],
    ids=lambda typed: typed[:20],
)
def test_it_is_shown_as_typed(typed):
    nodes = markdown.render(typed)
    assert text_of(nodes) == typed
    assert {node[0] for node in elements(nodes)} <= {"p", "a"}


def test_task_lists_alerts_breaks_in_cells_and_addresses_with_brackets():
    nodes = markdown.render(
        "- [x] a\n- [ ] b\n\n> [!NOTE]\n> c\n\n| d<br>e `<br>` |\n|-|\n\n"
        "https://e.org/F_(g). (https://e.org/h)"
    )
    assert [text_of([node]) for node in nodes[:3]] == ["☑ a☐ b", "Note\nc", "d\ne <br>"]
    links = [node[1]["href"] for node in elements(nodes) if node[0] == "a"]
    assert links == ["https://e.org/F_(g)", "https://e.org/h"]


def test_markup_becomes_elements_and_a_picture_only_a_link():
    nodes = markdown.render(
        "# T\n\n**src/** *a* _b_ ![c](https://e.org/c.png) [d](/api) https://e.org/f_g.\n\n"
        "3. x\n\n| h |\n|--:|\n| 1 |\n\n    if a:\n        b\n"
    )
    tags = " ".join(node[0] for node in elements(nodes))
    assert tags == "h2 p strong em em a span a ol li table thead tr th tbody tr td pre code"
    links = [node[1]["href"] for node in elements(nodes) if node[0] == "a"]
    assert links == ["https://e.org/c.png", "https://e.org/f_g"]
    assert (of_class(nodes, "right"), text_of(nodes[-1:])) == (["h", "1"], "if a:\n    b")


@pytest.mark.parametrize(
    ("language", "code", "keywords"),
    [
        ("py", "\n\ndef f():\n\treturn 1\n\n" * 200, 400),
        ("c", "int" + " " * 200 + "a;", 0),
        ("python", "def " * 200, 0),
        ("nothing", "def f(): ...", 0),
    ],
    ids=["in pieces", "a wide gap", "a long line", "unknown"],
)
def test_code_keeps_every_character_whether_it_is_highlighted_or_not(language, code, keywords):
    nodes = markdown.render(f"```{language}\n{code}\n```")
    assert (text_of(nodes), len(of_class(nodes, "keyword"))) == (code, keywords)


@pytest.mark.parametrize(
    "unit", ["One **b**.\r\n\r\n1. a\n\n2. b\n\n```\nc\n\nd\n```\nT\n-\n", "word "], ids=len
)
def test_a_streamed_text_is_rendered_right_and_in_linear_work(unit):
    text, draft, shown, work = unit * (4_000 // len(unit)), markdown.Draft(), [], 0
    for start in range(0, len(text), 3):
        if draft.add(text[start : start + 3]) or start + 3 >= len(text):
            work += draft.size
            keep, nodes = draft.render()
            shown[keep:] = nodes
    assert shown == markdown.render(text)
    assert work < 20 * len(text)


def test_a_long_block_is_rendered_few_times_and_not_at_all_past_the_limit():
    draft, work = markdown.Draft(), 0
    for _ in range(2_000):
        if draft.add("word " * 200):
            work += draft.size
            draft.render()
    assert work < 6 * markdown.MAX_CHARS


def test_a_picture_in_a_link_keeps_the_links_address():
    link = ["a", {"href": "https://b.example"}, "Picture: i"]
    assert markdown.render("[![i](https://a.example)](https://b.example)") == [["p", {}, link]]


def changes(old, new, end="\n"):
    nodes = diffs.render("".join(line + end for line in old), "\n".join(new))
    runs = ("".join(of_class(nodes, kind)) for kind in ("removed", "added"))
    return [[line[2:] for line in run.splitlines()] for run in runs], text_of(nodes)


def test_a_diff_leaves_out_no_changed_line(monkeypatch):
    long = [f"line {n}" for n in range(20_000)]
    assert changes([], ["new"])[0] == [[], ["new"]]
    assert changes(long[:40], [])[0] == [long[:40], []]
    assert changes(["\ufeffa", "b"], ["a"], end="\r\n")[0] == [["b"], []]
    assert changes([*"abcde"], [*"xbcyez"])[0] == [[*"ad"], [*"xyz"]]

    kept = [line for n, line in enumerate(long) if n % 5000 != 7]
    found, shown = changes(long, [*kept, "new"])
    assert found == [long[7::5000], ["new"]]
    assert shown.count("\n") < 50
    assert shown.endswith("Lines: 4 removed, 1 added\n")

    monkeypatch.setattr(diffs, "MAX_STEPS", 100_000)  # every other line would take 400 million
    (removed, added), _ = changes(long, long[::2])
    assert len(added) > 9_000
    assert set(removed) - set(added) == set(long[1::2])
