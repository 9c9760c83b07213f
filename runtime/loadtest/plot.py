"""A line chart as inline SVG. The page's style sheet colours it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import groupby

from callboard.loadtest.phrases import number

_WIDTH, _HEIGHT = 500, 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 482, 10, 176


def plot(
    title: str,
    times: Sequence[float],
    lines: Mapping[str, Sequence[float | None]],
    unit: str = " s",
    marks: Sequence[tuple[str, float]] = (),
) -> str:
    """A None leaves a gap in its line. Each of `marks` names a place on the x axis."""
    values = [value for line in lines.values() for value in line if value is not None]
    keys = "".join(f'<span class="s{n}">{escape(name)}</span>' for n, name in enumerate(lines))
    body = (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(_marks(times, list(lines.values()), max(values) or 1, unit, marks))}</svg>"
        if values
        else '<p class="empty">Not measured</p>'
    )
    return f"<figure><figcaption><h2>{escape(title)}</h2>{keys}</figcaption>{body}</figure>"


def _marks(
    times: Sequence[float],
    lines: Sequence[Sequence[float | None]],
    highest: float,
    unit: str,
    marks: Sequence[tuple[str, float]],
) -> Iterator[str]:
    levels, end = _ticks(highest), times[-1] or 1

    def x(at: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * at / end:.1f}"

    def y(value: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * value / levels[-1]:.1f}"

    for level in levels:
        yield f'<path class="grid" d="M{_LEFT} {y(level)}H{_RIGHT}"/>'
        yield f'<text class="y" x="{_LEFT - 8}" y="{y(level)}">{level:,.10g}</text>'
    for at in _ticks(end):
        if at <= end:
            yield f'<text x="{x(at)}" y="{_HEIGHT - 5}">{at:,g}{unit}</text>'
    for row, (name, at) in enumerate(marks):
        side, dx = ("before", -5) if at > end / 4 else ("after", 5)  # latency rises to the right
        yield f'<path class="mark" d="M{x(at)} {_TOP}V{_BOTTOM}"/>'
        yield (
            f'<text class="{side}" x="{x(at)}" dx="{dx}" '
            f'y="{_TOP + 14 * (row + 1)}">{escape(name)} {at:,g}</text>'
        )
    for n, line in reversed(list(enumerate(lines))):
        yield f'<g class="s{n}">'
        for _, run in groupby(zip(times, line, strict=True), lambda point: point[1] is None):
            points = [(at, value) for at, value in run if value is not None]
            yield f'<polyline points="{" ".join(f"{x(at)},{y(v)}" for at, v in points)}"/>'
            for at, value in points:
                yield (
                    f'<circle cx="{x(at)}" cy="{y(value)}" r="{2.5 if len(times) < 50 else 1}">'
                    f"<title>{number(value)} at {at:.1f}{unit}</title></circle>"
                )
        yield "</g>"


def _ticks(highest: float) -> list[float]:
    """Up to six round numbers, from 0 to `highest` or just past it."""
    unit = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(unit * n for n in (1, 2, 5, 10, 20) if unit * n * 5 >= highest)
    return [step * n for n in range(math.ceil(highest / step) + 1)]
