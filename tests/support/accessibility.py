"""Checks a page of the console with axe-core."""

from tests.support import ROOT, missing

AXE = ROOT / ".venv/npm/node_modules/axe-core/axe.min.js"
CHECK = """async () => {
  const root = document.documentElement, before = root.dataset.theme, found = [];
  for (const theme of ["light", "dark"]) {
    root.dataset.theme = theme;
    const { violations } = await axe.run("main", { resultTypes: ["violations"] });
    const serious = violations.filter(({ impact }) => ["serious", "critical"].includes(impact));
    found.push(...serious.flatMap(({ id, nodes }) => nodes.map((n) => [theme, id, n.html])));
  }
  if (before) root.dataset.theme = before;
  else delete root.dataset.theme;
  return found;
}"""


async def require_accessible(page):
    """No serious or critical violation, in either theme."""
    if not AXE.exists():
        missing("axe-core")
    await page.evaluate(f"() => {{ if (!window.axe) {{ {AXE.read_text()} }} }}")
    found = await page.evaluate(CHECK)
    assert not found, found
