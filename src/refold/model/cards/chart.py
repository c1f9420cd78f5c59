"""A chart of KL divergence against size, as SVG."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from refold.model.cards.markdown import one_line

_WIDTH, _HEIGHT = 720, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 630, 24, 344  # of the plot; labels need room on its right
_LINE = 14  # the height of a label
_ROUND = (1, 2, 5)


class Point(NamedTuple):
    label: str
    size: int
    kl: float  # more than zero


def draw_chart(points: Sequence[Point]) -> str:
    """Return the chart. Its background is white, so that it can be read on a dark page."""
    unit, scale = ("GB", 1e9) if max(point.size for point in points) >= 1e9 else ("MB", 1e6)
    across = _find_even_ticks([point.size / scale for point in points])
    up = _find_log_ticks([point.kl for point in points])

    def x(size: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (size - across[0]) / (across[-1] - across[0])

    def y(kl: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * math.log(kl / up[0]) / math.log(up[-1] / up[0])

    shapes = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="#fff"/>']
    for tick in across:
        shapes += [_line(x(tick), _TOP, x(tick), _BOTTOM)]
        shapes += [_text(x(tick), _BOTTOM + 18, f"{tick:g}", "middle")]
    for tick in up:
        shapes += [_line(_LEFT, y(tick), _RIGHT, y(tick))]
        shapes += [_text(_LEFT - 8, y(tick) + 4, f"{tick:g}", "end")]
    shapes.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 14, f"Size ({unit})", "middle"))
    title = _text(-(_TOP + _BOTTOM) / 2, 20, "KL divergence (lower is better)", "middle")
    shapes.append(f'<g transform="rotate(-90)">{title}</g>')
    shapes += _draw_points([(y(point.kl), x(point.size / scale), point.label) for point in points])
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="12" fill="#222">'
    )
    return "\n".join([opening, *shapes, "</svg>", ""])


def _draw_points(places: list[tuple[float, float, str]]) -> Iterator[str]:
    """Yield each point with its label, which moves down until it is clear of those above."""
    taken: list[tuple[float, float, float]] = []
    for y, x, label in sorted(places):
        line, end = y - 5, x + 8 * len(label) + 8
        for above, left, right in sorted(taken):
            if x < right and left < end and abs(line - above) < _LINE:
                line = above + _LINE
        taken.append((line, x, end))
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="#1f6feb"/>'
        yield _text(x + 7, line, label, "start")


def _find_even_ticks(values: Sequence[float]) -> list[float]:
    low, high = 0.98 * min(values), 1.02 * max(values)
    power = 10 ** math.floor(math.log10((high - low) / 8))
    step = next(power * n for n in (*_ROUND, 10) if (high - low) / (power * n) <= 8)
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _find_log_ticks(values: Sequence[float]) -> list[float]:
    low, high = 0.95 * min(values), 1.05 * max(values)
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    ticks = [n * 10.0**power for power in powers for n in (_ROUND if len(powers) < 9 else (1,))]
    first, last = max(t for t in ticks if t <= low), min(t for t in ticks if t >= high)
    return [tick for tick in ticks if first <= tick <= last]


def _line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" stroke="#ddd"/>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(one_line(text))}</text>'
