"""The results as SVG: bars for single rows, and curves over the size. Both show medians and ranges."""

import math
from collections.abc import Sequence
from xml.sax.saxutils import escape

from .catalog import CONTENDERS, HIGHER_IS_BETTER, RINGWAY, SWEEP_SIZES, Row, size_name
from .results import Results, Spread
from .tables import number

COLOURS = {
    RINGWAY: "#1f63c6",
    "ompi": "#d9730d",
    "ompi-thread": "#8c564b",
    "ofi": "#2a9d6f",
    "ucx": "#a05fb4",
    "ompi-shm": "#d9730d",
    "ompi-staged": "#8c564b",
    "mpich-shm": "#2a9d6f",
    "ucx-shm": "#a05fb4",
}
VARIANT, PEER, INK, GRID = "#8fb4e8", "#9aa0a6", "#202124", "#e3e5e8"
LABELS = {
    "p50_us": "median latency, µs",
    "p99_us": "p99 latency, µs",
    "msgs_per_s": "messages a second",
    "mb_per_s": "MB/s",
    "cpu_s_per_gb": "CPU seconds per GB",
    "overlap_pct": "% of the transfer hidden",
    "transfer_ms": "transfer alone, ms",
    "cpu_pct": "% CPU while waiting",
    "receiver_growth_mib": "receiver's growth, MiB",
    "p50_ms": "median, ms",
    "p99_ms": "p99, ms",
    "mean_us": "mean, µs",
}
WIDTH, COLUMNS, BAR = 990, 3, 18


def bars(rows: Sequence[Row], results: Results) -> str | None:
    """A small panel for the first figure of each row that has something to compare."""
    panels = []
    for row in rows:
        key = row.keys[0]
        spreads = {name: spread for name in CONTENDERS if (spread := results.spread(row.name, name, key))}
        if len(spreads) > 1:
            panels.append((row, key, spreads))
    shapes, top = [], 8
    for first in range(0, len(panels), COLUMNS):
        line = panels[first : first + COLUMNS]
        for column, (row, key, spreads) in enumerate(line):
            shapes.append(_moved(column * WIDTH / COLUMNS, top, _bar_panel(row, key, spreads)))
        top += 58 + BAR * max(len(spreads) for _, _, spreads in line)
    return _document(top, shapes) if shapes else None


def curves(rows: Sequence[Row], results: Results) -> str | None:
    """Latency and bandwidth at every size of a sweep."""
    panels = [
        _curve_panel("Ping-pong: median latency, µs", _series(rows, results, "p50_us"), logarithmic=True),
        _curve_panel("Streaming: MB/s", _series(rows, results, "mb_per_s"), logarithmic=False),
        _curve_panel("Streaming: messages a second", _series(rows, results, "msgs_per_s"), logarithmic=True),
    ]
    shapes = [_moved(0, 300 * index, panel) for index, panel in enumerate(filter(None, panels))]
    return _document(300 * len(shapes), shapes) if shapes else None


def _bar_panel(row: Row, key: str, spreads: dict[str, Spread]) -> list[str]:
    better = "higher" if key in HIGHER_IS_BETTER else "lower"
    shapes = [
        _text(12, 16, row.name, 'font-weight="bold" font-size="14"'),
        _text(12, 32, f"{LABELS.get(key, key)}; {better} is better", 'fill="#5f6368"'),
    ]
    left, scale = 112, 140 / (max(spread.most for spread in spreads.values()) or 1)
    for index, (name, spread) in enumerate(spreads.items()):
        y = 49 + index * BAR
        colour = COLOURS[RINGWAY] if name == RINGWAY else VARIANT if name.startswith(RINGWAY) else PEER
        shapes += [
            _text(left - 6, y + 4, name, 'text-anchor="end"'),
            _line([(left, y), (left + max(spread.median * scale, 1), y)], colour, 13),
            _line([(left + spread.least * scale, y), (left + spread.most * scale, y)], INK, 1),
            _text(left + spread.most * scale + 6, y + 4, number(spread.median)),
        ]
    return shapes


def _series(rows: Sequence[Row], results: Results, key: str) -> dict[str, dict[int, Spread]]:
    series = {
        name: {row.size or 1: spread for row in rows if (spread := results.spread(row.name, name, key))}
        for name in (*(rows[0].peers if rows else ()), RINGWAY)
    }
    # The headline rows alone are too few sizes to join with a line.
    return {name: points for name, points in series.items() if len(points) > 3}


def _curve_panel(title: str, series: dict[str, dict[int, Spread]], logarithmic: bool) -> list[str]:
    if not series:
        return []
    spreads = [spread for points in series.values() for spread in points.values()]
    ticks = _ticks(
        min(spread.least for spread in spreads), max(spread.most for spread in spreads), logarithmic
    )
    left, right, top, bottom = 90, WIDTH - 130, 40, 265

    def place(size: int, value: float) -> tuple[float, float]:
        low, at, high = (
            math.log(max(v, ticks[0])) if logarithmic else v for v in (ticks[0], value, ticks[-1])
        )
        across = math.log2(size) / math.log2(SWEEP_SIZES[-1])
        return left + (right - left) * across, bottom - (bottom - top) * (at - low) / (high - low)

    shapes = [_text(left, 26, title, 'font-weight="bold" font-size="14"')]
    for tick in ticks:
        _, y = place(1, tick)
        shapes += [
            _line([(left, y), (right, y)], GRID, 1),
            _text(left - 8, y + 4, f"{tick:,.9g}", 'text-anchor="end"'),
        ]
    for size in (size for size in SWEEP_SIZES if size.bit_count() == 1):
        x, _ = place(size, ticks[0])
        label = _text(x, bottom + 18, size_name(size), 'text-anchor="middle"')
        shapes += [_line([(x, top), (x, bottom)], GRID, 1), label]
    for index, (name, points) in enumerate(series.items()):
        colour, width, y = COLOURS[name], 3 if name == RINGWAY else 1.5, top + BAR * (len(series) - index)
        band = [place(size, spread.most) for size, spread in points.items()]
        band += [place(size, spread.least) for size, spread in reversed(points.items())]
        shapes += [
            f'<polygon points="{_points(band)}" fill="{colour}" fill-opacity="0.13"/>',
            _line([place(size, spread.median) for size, spread in points.items()], colour, width),
            _line([(right + 12, y), (right + 32, y)], colour, width),
            _text(right + 38, y + 4, name),
        ]
    return shapes


def _ticks(least: float, most: float, logarithmic: bool) -> list[float]:
    least, most = max(least, 1e-2), max(most, 1e-2)
    if logarithmic:
        return [
            10.0**power for power in range(math.floor(math.log10(least)), math.floor(math.log10(most)) + 2)
        ]
    power = 10.0 ** (math.floor(math.log10(most)) - 1)
    step = next(digit * power for digit in (2, 5, 10, 20) if most / (digit * power) <= 7)
    return [index * step for index in range(math.ceil(most / step) + 1)]


def _text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(content)}</text>'


def _line(points: list[tuple[float, float]], colour: str, width: float) -> str:
    return f'<polyline points="{_points(points)}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def _points(points: list[tuple[float, float]]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def _moved(x: float, y: float, shapes: list[str]) -> str:
    return "\n".join([f'<g transform="translate({x:.0f} {y:.0f})">', *shapes, "</g>"])


def _document(height: int, shapes: list[str]) -> str:
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12" fill="{INK}">'
    )
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])
