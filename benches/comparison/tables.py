"""The results as Markdown tables, padded so that they read well in a terminal too."""

import math
from collections.abc import Iterator, Sequence

from .catalog import CONTENDERS, HIGHER_IS_BETTER, RINGWAY, Catalog, Row, Target
from .results import Results, Spread

TIMES = "\N{MULTIPLICATION SIGN}"


def summary(catalog: Catalog, rows: Sequence[Row], results: Results) -> str:
    """Each of Ringway's figures beside the best peer's and the targets."""
    heading = ["row", "figure", "contender", "median (range)", "runs", "compared with"]
    heading += ["ratio", "in turn", "target"]
    lines = [
        line
        for row in rows
        for key in row.keys
        for contender in CONTENDERS
        if contender.startswith(RINGWAY) and (line := _summary_line(catalog, results, row, key, contender))
    ]
    verdicts = " ".join(line[-1] for line in lines)
    met, missed = verdicts.count(": met"), verdicts.count(": MISSED")
    return f"{_table(heading, lines)}\nTargets met: {met} of the {met + missed} that were measured.\n"


def report(catalog: Catalog, results: Results) -> str:
    rows = list(catalog.rows.values())
    failures = [[run.row, run.contender, _code(run.error or "")] for run in results.failures()]
    sections = [
        "# Ringway beside MPI\n",
        "".join(f"- {name}: {_code(value)}\n" for name, value in results.setup.items()),
        "## Targets\n",
        summary(catalog, rows, results),
        "## Every contender\n",
        _table(["row", "figure", "contender", "median (range)", "runs"], list(_everything(rows, results))),
    ]
    if failures:
        sections += ["## Failed runs\n", _table(["row", "contender", "error"], failures)]
    return "\n".join(sections)


def number(value: float) -> str:
    """Three significant digits, and every digit of a whole number."""
    decimals = 0 if value == 0 else min(max(2 - math.floor(math.log10(value)), 0), 3)
    return f"{value:,.{decimals}f}"


def _summary_line(catalog: Catalog, results: Results, row: Row, key: str, contender: str) -> list[str] | None:
    ours = results.spread(row.name, contender, key)
    if not ours:
        return None
    targets = [t for t in catalog.targets if (t.row, t.key, t.contender) == (row.name, key, contender)]
    rival = results.best_peer(row, key)
    for other in (target.base_contender for target in targets if target.base_contender):
        theirs = results.spread(row.name, other, key)
        rival = (other, theirs) if theirs else None
    paired = results.paired_ratio(row.name, contender, rival[0], key) if rival else None
    for base in (target.base_row for target in targets if target.base_row):
        theirs = results.spread(base, contender, key)
        rival, paired = (base, theirs) if theirs else None, None
    ratio = ours.median / rival[1].median if rival and rival[1].median else None
    return [
        row.name,
        key,
        contender,
        _spread(ours),
        str(ours.runs),
        f"{rival[0]} {_spread(rival[1])}" if rival else "",
        *("" if value is None else f"{value:.2f}{TIMES}" for value in (ratio, paired)),
        "; ".join(_verdict(target, ours.median if target.absolute else ratio) for target in targets),
    ]


def _verdict(target: Target, value: float | None) -> str:
    sign = "≥" if target.key in HIGHER_IS_BETTER else "≤"
    bound = f"{sign} {target.bound:.3g}{'' if target.absolute else TIMES}"
    return f"{bound}: {'not compared' if value is None else 'met' if target.holds(value) else 'MISSED'}"


def _everything(rows: Sequence[Row], results: Results) -> Iterator[list[str]]:
    for row in rows:
        for key in row.keys:
            for contender in CONTENDERS:
                if spread := results.spread(row.name, contender, key):
                    yield [row.name, key, contender, _spread(spread), str(spread.runs)]


def _spread(spread: Spread) -> str:
    extremes = f" ({number(spread.least)}-{number(spread.most)})" if spread.runs > 1 else ""
    return number(spread.median) + extremes


def _code(text: str) -> str:
    """Text from outside, which must stay text in Markdown and in a terminal."""
    return "`" + "".join(c if c.isprintable() and c not in "`|" else " " for c in text) + "`"


def _table(heading: list[str], lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(heading, *lines, strict=True)]
    lines = [heading, ["-" * width for width in widths], *lines]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)
