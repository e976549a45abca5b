"""Compares Ringway with MPI libraries, over TCP and through shared memory.

It builds Ringway, finds or installs the libraries (see benches/peer), and runs the contenders of each row in
turn, several times over. Then it writes report.md and SVG plots. Use an otherwise idle machine.

Every run is saved at once, so the same command carries on where it stopped. A new build of Ringway, or other
RINGWAY_ variables, begin a new comparison. The exit status is 1 if a run failed, and 3 if runs remain.
"""

import argparse
import fnmatch
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import plots, tables
from .catalog import CONTENDERS, HOST_PEERS, PEERS, RINGWAY, Catalog, Row, catalog
from .results import ComparisonError, Results
from .runner import BENCHES, Testbed, build_ringway

FAILED, UNFINISHED, INTERRUPTED = 1, 3, 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if bool(options.hosts) != bool(options.interface):
        parser.error("--hosts and --interface go together")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    try:
        return _compare(options)
    except (ComparisonError, OSError) as error:
        print(f"compare: {error}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--rows", help="groups, names or patterns, as in sweep,idle,'stream-*MiB' (default: headline)")
    add("--list", action="store_true", help="show the groups, rows and contenders")
    add("--peers", help="the MPI libraries, or none (default: those that each row's targets name)")
    add("--variants", nargs="?", const="*", default="none", help="also run the rows' variants: all, or these")
    add("--repeats", type=int, default=5, help="runs of each contender in each row (default: %(default)s)")
    add("--seconds", type=float, default=float("inf"), help="start no run after this long")
    add("--retry", action="store_true", help="make the runs that failed again")
    add(
        "--out", type=Path, default=BENCHES.parent / "target/compare", help="folder (default: target/compare)"
    )
    add("--report", action="store_true", help="run nothing; report on the last comparison in that folder")
    add("--ringway", type=Path, help="the ringway command to measure (default: build this checkout)")
    add("--hosts", help="two nodes, as in a,b, that ssh reaches and that see these files at the same paths")
    add("--interface", help="the network interface that joins them")
    return parser


def _compare(options: argparse.Namespace) -> int:
    known = catalog(one_host=not options.hosts)
    if options.list:
        for group, names in {**known.groups, "contenders": list(CONTENDERS)}.items():
            print(f"{group}: {' '.join(names)}\n")
        return 0
    rows = _select_rows(known, options.rows or ("*" if options.report else "headline"))
    path = options.out / "results.jsonl"
    if options.report:
        _publish(known, rows, Results(path))
        return 0

    peers = _select(CONTENDERS, options.peers) if options.peers else None
    variants = _select(CONTENDERS, options.variants)
    line_up = {row: _contenders(row, peers, variants, one_host=not options.hosts) for row in rows}
    testbed = Testbed((options.ringway or build_ringway()).resolve(), options.hosts, options.interface)
    versions = testbed.install_peers(name for names in line_up.values() for name in names)
    options.out.mkdir(parents=True, exist_ok=True)
    results = Results(path, testbed.describe(versions))

    remaining = _measure(testbed, results, list(_due(line_up, results, options)), options.seconds)
    _publish(known, rows, results)
    if remaining:
        print(f"{remaining} runs remain: repeat the command to go on.")
        return UNFINISHED
    if failed := [run for run in results.failures() if run.contender in line_up.get(known.rows[run.row], ())]:
        print(f"{len(failed)} runs failed: the report says why, and --retry makes them again.")
        return FAILED
    return 0


def _select(names: Sequence[str], patterns: str) -> list[str]:
    chosen = []
    for pattern in [] if patterns == "none" else patterns.split(","):
        if not (matches := fnmatch.filter(names, pattern.strip())):
            raise ComparisonError(f"nothing is called {pattern!r}; --list shows what there is")
        chosen += matches
    return chosen


def _select_rows(known: Catalog, patterns: str) -> list[Row]:
    chosen = _select([*known.groups, *known.rows], patterns)
    names = (name for choice in chosen for name in known.groups.get(choice, [choice]))
    return [known.rows[name] for name in dict.fromkeys(names)]


def _group(known: Catalog, name: str) -> list[Row]:
    return [known.rows[row] for row in known.groups.get(name, [])]


def _contenders(row: Row, peers: list[str] | None, variants: list[str], one_host: bool) -> list[str]:
    # A library that counts for no target runs wherever the others do, if it is asked for.
    asked = row.peers if peers is None else peers
    rivals = [name for name in asked if name in row.peers or (name not in PEERS and row.peers == PEERS)]
    names = dict.fromkeys(
        [RINGWAY, *row.others, *rivals, *(name for name in row.variants if name in variants)]
    )
    return [name for name in names if one_host or name not in HOST_PEERS]


def _due(
    line_up: dict[Row, list[str]], results: Results, options: argparse.Namespace
) -> Iterator[tuple[Row, str, int]]:
    """A row's repeats lie far apart and its contenders close together, so a slow spell favours nobody."""
    for repeat in range(options.repeats):
        for row, names in line_up.items():
            first = repeat % len(names)
            for name in names[first:] + names[:first]:
                done = results.runs(row.name, name).get(repeat)
                if not done or (done.error and options.retry):
                    yield row, name, repeat


def _measure(testbed: Testbed, results: Results, due: list[tuple[Row, str, int]], seconds: float) -> int:
    """Gives the number of runs that there was no time for."""
    start = time.monotonic()
    for index, (row, name, repeat) in enumerate(due):
        if index and time.monotonic() - start > seconds:
            return len(due) - index
        run = testbed.measure(row, name, repeat, results.runs(row.name, name).values())
        results.add(run)
        figures = (f"{key}={tables.number(run.figures[key])}" for key in row.keys)
        outcome = f"failed: {run.error!r}" if run.error else " ".join(figures)
        print(f"[{index + 1}/{len(due)}] {row.name} {name}: {outcome}", file=sys.stderr)
    return 0


def _publish(known: Catalog, rows: list[Row], results: Results) -> None:
    files = {
        "report.md": tables.report(known, results),
        "headline.svg": plots.bars(_group(known, "headline"), results),
        "collectives.svg": plots.bars(_group(known, "collectives"), results),
        "habits.svg": plots.bars(_group(known, "habits"), results),
        "sweep.svg": plots.curves(_group(known, "sweep"), results),
        "host.svg": plots.bars(_group(known, "host"), results),
        "host-sweep.svg": plots.curves(_group(known, "host-sweep"), results),
    }
    folder = results.path.parent
    for name, content in files.items():
        if content:
            (folder / name).write_text(content, encoding="utf-8")
        else:
            (folder / name).unlink(missing_ok=True)  # It would show an earlier comparison.
    print(tables.summary(known, rows, results))
    print(f"Wrote {', '.join(name for name, content in files.items() if content)} in {folder}")
