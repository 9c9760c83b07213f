"""A report as one HTML page, which has no script and loads nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape
from itertools import zip_longest

from callboard.loadtest import phrases
from callboard.loadtest.baseline import Baseline
from callboard.loadtest.figures import Report, Spread
from callboard.loadtest.plot import plot
from callboard.loadtest.search import curve

_STYLE = """
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --line: #e1e4ea; --text: #1c2029;
  --muted: #626a7a; --s0: #4f56d6; --s1: #c9740a; --bad: #c0303a }
@media (prefers-color-scheme: dark) { :root { --page: #101216; --card: #1c1f26; --line: #2b303b;
  --text: #e4e7ee; --muted: #949cad; --s0: #9aa1ff; --s1: #f0b955; --bad: #ff8b90 } }
* { box-sizing: border-box; margin: 0 }
body { max-width: 1120px; margin: auto; padding: 32px 20px; display: grid; gap: 14px;
  grid-template-columns: minmax(0, 1fr); background: var(--page); color: var(--text);
  font: 14px/1.5 system-ui, sans-serif }
h1 { font-size: 22px; font-weight: 600; overflow-wrap: anywhere }
h2 { font-size: 14px; font-weight: 600; margin-right: auto }
p, ul, thead, small { color: var(--muted) }
ul { padding-left: 20px }
section { display: grid; gap: 14px; --least: 440px;
  grid-template-columns: repeat(auto-fit, minmax(min(var(--least), 100%), 1fr)) }
.headlines { --least: 220px }
.headlines b { display: block; font-size: 24px; font-weight: 600 }
.card, figure { padding: 14px 18px; background: var(--card); border: 1px solid var(--line);
  border-radius: 10px; overflow-x: auto; break-inside: avoid }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 6px 8px; text-align: right; vertical-align: top; white-space: nowrap }
th { font-weight: 500 }
td { border-top: 1px solid var(--line) }
tr > :first-child, .problems tr > :nth-child(even) { text-align: left }
.problems td:nth-child(2) { color: var(--bad); font-weight: 600 }
.problems td:last-child { width: 100%; min-width: 16em; white-space: normal;
  overflow-wrap: anywhere }
figcaption { display: flex; gap: 14px; margin-bottom: 8px }
figcaption span::before { content: "● " }
.s0 { color: var(--s0) } .s1 { color: var(--s1) }
.empty { display: grid; place-items: center; aspect-ratio: 5 / 2 }
svg { display: block; width: 100% }
svg text { fill: var(--muted); font-size: 11px; text-anchor: middle }
svg .y { text-anchor: end; dominant-baseline: middle }
svg .before { text-anchor: end } svg .after { text-anchor: start }
.mark { stroke: var(--muted); stroke-dasharray: 4 3 }
.verdicts p { color: var(--text) } .verdicts .bad { color: var(--bad); font-weight: 600 }
section:empty { display: none }
.grid { stroke: var(--line) }
polyline { fill: none; stroke: currentColor; stroke-width: 1.8; stroke-linejoin: round }
circle { fill: currentColor; stroke: transparent; stroke-width: 10 }
"""


def page(report: Report, baseline: Baseline | None = None) -> str:
    title = escape(f"Load test of {report.target}")
    headlines = "".join(
        f'<div class="card"><p>{label}</p><b>{figure}</b><p>{detail}</p></div>'
        for label, figure, detail in (map(escape, row) for row in phrases.headlines(report))
    )
    verdicts = "".join(
        f'<p class="{"bad" if is_bad else "good"}">{escape(text)}</p>'
        for is_bad, text in phrases.verdicts(report)
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{_STYLE}</style>
<header><h1>{title}</h1><p>{escape(phrases.load(report))}</p></header>
{verdicts and f'<div class="card verdicts">{verdicts}</div>'}
<section>{"".join(_against_load(report))}{"".join(_against_baseline(report, baseline))}</section>
{_table("steps", phrases.STEP_COLUMNS, phrases.steps(report))}
{_table("baseline", phrases.BASELINE_COLUMNS, phrases.differences(report))}
<section class="headlines">{headlines}</section>
{_table("problems", phrases.PROBLEM_COLUMNS, phrases.problems(report))}
{_table("latencies", phrases.LATENCY_COLUMNS, phrases.latencies(report))}
<ul>{"".join(f"<li>{escape(note)}</li>" for note in report.notes)}</ul>
<section>{"".join(_plots(report))}</section>
<small>Latencies count from when a prompt was due, and are plotted there.
Driven by {escape(report.generator)}.</small>
</html>
"""


def _table(name: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    if not rows:
        return ""
    head, body = line("th", columns), "".join(line("td", row) for row in rows)
    return f'<div class="card {name}"><table><thead>{head}</thead>{body}</table></div>'


def _against_load(report: Report) -> Iterator[str]:
    if not (points := curve(report)):
        return
    loads, unit = [point.load for point in points], report.plan.unit
    places = {"knee": report.knee, "most": report.search.max_load if report.search else None}
    marks = [(name, load) for name, load in places.items() if load]
    yield plot(f"Turn, ms, by {unit}", loads, _percentiles([p.turn for p in points]), "", marks)
    ended = {"ended": [point.turns_per_second for point in points]}
    yield plot(f"Turns a second, by {unit}", loads, ended, "")


def _against_baseline(report: Report, baseline: Baseline | None) -> Iterator[str]:
    """The very samples that the verdicts come from."""
    for figure, now in report.batches.items() if baseline else ():
        if baseline and figure.endswith(("turn.p50", "turn.p99")):
            pairs = list(zip_longest(now, baseline.batches.get(figure, ())))
            lines = {"now": [a for a, _ in pairs], "baseline": [b for _, b in pairs]}
            title = f"Turn {figure[-3:]}, ms, by tenth of the run"
            yield plot(title, range(1, len(pairs) + 1), lines, "")


def _plots(report: Report) -> Iterator[str]:
    moments = report.timeline
    charts: dict[str, dict[str, list[float | None]]] = {
        "Turns a second": {
            "ended": [m.turns_per_second for m in moments],
            "offered": [m.offered_per_second for m in moments],
        },
        "Prompts in flight": {"queued or running": [m.in_flight for m in moments]},
        "First token, ms": _percentiles([m.first_token for m in moments]),
        "Turn, ms": _percentiles([m.turn for m in moments]),
        "Interrupt, ms": _percentiles([m.interrupt for m in moments]),
        "Loop lag, ms": _percentiles([m.loop_lag for m in moments]),
        "CPU, % of a core": {"all threads": [m.cpu_percent for m in moments]},
        "Memory, MiB": {"resident": [m.memory_mib for m in moments]},
    }
    if not report.interrupt:
        del charts["Interrupt, ms"]
    return (plot(title, [m.at for m in moments], lines) for title, lines in charts.items())


def _percentiles(spreads: Sequence[Spread | None]) -> dict[str, list[float | None]]:
    return {
        "p50": [s.p50 if s else None for s in spreads],
        "p99": [s.p99 if s else None for s in spreads],
    }
