"""The results as an SVG: bars of CPU per turn, on a linear scale for each workload."""

from html import escape

from .results import Results, figure

WIDTH, MARGIN, LEFT, LONGEST, ROW = 760, 20, 230, 440, 22

# It paints its own background, as a page's theme need not be the one that the image is told of.
STYLE = """<style>
svg { --paper: #fff; --ink: #1f2328; --faint: #59636e; --bar: #9aa4af; --ours: #0969da }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #f0f6fc; --faint: #9198a1; --bar: #656c76; --ours: #4493f8 }
}
text { font: 13px system-ui, sans-serif; fill: var(--ink) }
rect { fill: var(--bar) }
.paper { fill: var(--paper) }
.title { font-size: 16px; font-weight: 600 }
.heading, text.callboard { font-weight: 600 }
.note { font-size: 11px; fill: var(--faint) }
.name { text-anchor: end }
rect.callboard { fill: var(--ours) }
</style>"""
TITLE = "CPU time per turn (shorter is better)"


def text(x: float, y: int, words: str, classes: str) -> str:
    return f'<text x="{x:.0f}" y="{y}" class="{classes}">{escape(words)}</text>'


def chart(results: Results) -> str:
    y = 32
    parts = [text(MARGIN, y, TITLE, "title")]
    for workload, load in results.workloads.items():
        y += ROW + 12
        parts.append(text(MARGIN, y, f"{workload}: {load}", "heading"))
        costs = {peer: results.median(peer, workload) for peer in results.peers}
        most = max(filter(None, costs.values()), default=1)
        for peer in sorted(costs, key=lambda peer: costs[peer] or float("inf")):
            y += ROW
            cost = costs[peer]
            length = (cost or 0) / most * LONGEST
            value = f"{figure(cost)} ms" if cost else results.failure(peer, workload) or "not run"
            parts += [
                text(LEFT - 10, y, results.label(peer), f"name {peer}"),
                f'<rect x="{LEFT}" y="{y - 13}" width="{length:.1f}" height="17" class="{peer}"/>',
                text(LEFT + length + 6, y, value, peer),
            ]
    about = f"The floor is a bare loop with no fsync or recovery. {results.method()}."
    y += ROW + 12
    parts += [text(MARGIN, y, about, "note"), text(MARGIN, y + 16, f"{results.machine}.", "note")]
    height = y + 16 + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{WIDTH}" height="{height}"'
            f' viewBox="0 0 {WIDTH} {height}"><title>{TITLE}</title>',
            STYLE,
            '<rect width="100%" height="100%" rx="6" class="paper"/>',
            *parts,
            "</svg>\n",
        ]
    )
