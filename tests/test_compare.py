"""benches/compare: its verdicts and files on made-up runs, and its slices on the real ringway command."""

import contextlib
import io
import os
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

from comparison import plots, tables
from comparison.catalog import SWEEP_SIZES, catalog, latency
from comparison.command import main
from comparison.results import ComparisonError, Results, Run
from comparison.runner import parse_figures

CATALOG = catalog(one_host=True)


class Comparison(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path = Path(folder.name) / "results.jsonl"

    def record(self, row: str, key: str, values: dict[str, list[float]]) -> Results:
        results = Results(self.path, ("first", {}))
        for contender, repeats in values.items():
            for repeat, value in enumerate(repeats):
                results.add(Run(row, contender, repeat, 1, {key: value}))
        return results

    def summary(self, row: str, key: str, values: dict[str, list[float]]) -> str:
        return tables.summary(CATALOG, [CATALOG.rows[row]], self.record(row, key, values))

    def test_a_rate_is_judged_against_the_fastest_tcp_peer_by_medians(self) -> None:
        values = {"ringway": [1.0, 105, 900], "ompi": [50.0], "ucx": [100.0], "ompi-shm": [999.0]}
        summary = self.summary("stream-1MiB", "mb_per_s", values)
        self.assertRegex(summary, r"105 \(1.00-900\).*ucx 100 .*1.05.*≥ 1.1.: MISSED; ≥ 1.: met")

    def test_a_row_of_one_host_is_judged_against_the_fastest_peer_over_shared_memory(self) -> None:
        values = {"ringway": [110.0], "ompi-shm": [50.0], "ompi-staged": [100.0], "ucx": [999.0]}
        summary = self.summary("host-pool-8MiB", "mb_per_s", values)
        self.assertRegex(summary, r"ompi-staged 100 .*1.10.*≥ 1.2.: MISSED")

    def test_the_ratio_in_turn_is_shown_but_decides_nothing(self) -> None:
        summary = self.summary("stream-1MiB", "mb_per_s", {"ringway": [20, 30, 160], "ofi": [10, 60, 80]})
        self.assertRegex(summary, r"0.50.\s*\| 2.00.*≥ 1.1.: MISSED")

    def test_a_latency_is_judged_against_the_lowest(self) -> None:
        summary = self.summary("latency-8B", "p99_us", {"ringway": [9], "ompi": [8], "ofi": [20]})
        self.assertRegex(summary, r"ompi 8.00 .*≤ 1.: MISSED")

    def test_a_ratio_without_a_peer_is_not_called_met(self) -> None:
        self.assertIn("met: 0 of the 0", self.summary("stream-25B", "msgs_per_s", {"ringway": [1e9]}))

    def test_runs_of_another_build_are_kept_apart(self) -> None:
        self.record("idle", "cpu_pct", {"ringway": [5]})
        self.assertEqual(Results(self.path, ("second", {})).runs("idle", "ringway"), {})
        self.assertEqual(len(Results(self.path, ("first", {})).runs("idle", "ringway")), 1)

    def test_a_damaged_or_newer_file_is_refused_by_line(self) -> None:
        for text in ('{"form', '{"format": 2}'):
            self.path.write_text(f"\n{text}\n")
            self.assertRaisesRegex(ComparisonError, "line 2", Results, self.path)

    def test_both_output_formats_give_the_same_figures(self) -> None:
        for line in ('{"workload":"x","bytes":8,"p50_us":1.50}\n', "x bytes=8 p50_us=1.50 over_20ms=3/9\n"):
            self.assertEqual(parse_figures(line), {"bytes": 8, "p50_us": 1.5})

    def test_plots_are_well_formed_and_name_the_contenders(self) -> None:
        for size in SWEEP_SIZES:
            results = self.record(latency(size).name, "p50_us", {"ringway": [0, size], "ofi": [3, 4]})
        for svg in (
            plots.curves(list(map(latency, SWEEP_SIZES)), results),
            plots.bars([latency(16)], results),
        ):
            self.assertLessEqual({"ringway", "ofi"}, set(ElementTree.fromstring(svg or "").itertext()))

    def test_a_comparison_can_be_made_in_slices(self) -> None:
        arguments = ["--rows=idle", "--peers=none", "--repeats=2", "--seconds=0", f"--out={self.path.parent}"]
        arguments.append(f"--ringway={os.environ['COMMAND_UNDER_TEST']}")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            self.assertEqual([main(arguments) for _ in range(3)], [3, 0, 0])
        self.assertEqual(list(Results(self.path).runs("idle", "ringway")), [0, 1])
        self.assertIn("cpu_pct", printed.getvalue())
