"""Prepares the contenders, and makes one measurement of one of them."""

import contextlib
import hashlib
import json
import os
import platform
import re
import signal
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .catalog import MIB, POOL, RINGWAY, SETTINGS, UNCHANGED, Row
from .results import ComparisonError, Run

BENCHES = Path(__file__).resolve().parent.parent
RUN_SECONDS = 0.5
TIMEOUT_SECONDS = 120
STREAM_OPTIONS = {"stream": [], "fresh": ["--buffers", "fresh"], "both": ["--both-ways"]}


@dataclass(frozen=True)
class Testbed:
    ringway: Path
    #: Both None on one machine.
    hosts: str | None
    interface: str | None

    def install_peers(self, contenders: Iterable[str]) -> str:
        """Gives the versions of the libraries."""
        libraries = {
            "openmpi" if name.startswith("ompi") else "mpich"
            for name in contenders
            if name == UNCHANGED or not name.startswith(RINGWAY)
        }
        if self.hosts:
            libraries.add("mpich")  # Its launcher starts Ringway too.
        if not libraries:
            return "none"
        return ", ".join(_output([str(BENCHES / "peer"), "install", *sorted(libraries)]).splitlines())

    def describe(self, peers: str) -> tuple[str, dict[str, str]]:
        """An identity that changes with whatever would change the figures, and a description."""
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        chosen = {n: v for n, v in os.environ.items() if n.startswith("RINGWAY_") and n != "RINGWAY_SECRET"}
        programs = self.ringway.read_bytes() + (BENCHES / "scenarios.c").read_bytes()
        setup = {
            "machine": f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} CPUs",
            "kernel": f"Linux {platform.release()}",
            "link": f"{self.interface} between {self.hosts}" if self.hosts else "loopback, CUBIC",
            "build": f"{_output([str(self.ringway), '--version'])} ({_digest(programs)})",
            "settings": " ".join(f"{name}={value}" for name, value in sorted(chosen.items())) or "defaults",
        }
        # Which libraries were asked for may differ from slice to slice.
        return _digest(json.dumps(setup).encode()), {**setup, "peers": peers}

    def measure(self, row: Row, contender: str, repeat: int, earlier: Iterable[Run]) -> Run:
        count = row.count or self._count(row, earlier)
        lane = {} if row.shares_memory else {"RINGWAY_SHARED_MEMORY": "off"}
        environment = {
            **os.environ,
            **lane,
            **SETTINGS.get(contender, {}),
            "PEERS_RINGWAY": str(self.ringway),
        }
        if self.hosts and self.interface:
            environment |= {"PEERS_HOSTS": self.hosts, "PEERS_INTERFACE": self.interface}
            environment.setdefault("RINGWAY_INTERFACE", self.interface)
        try:
            figures = parse_figures(_run(self.command(row, contender, count), environment))
            if missing := [key for key in row.keys if key not in figures]:
                raise ComparisonError(f"it printed no {missing[0]}")
        except ComparisonError as error:
            return Run(row.name, contender, repeat, count, error=str(error))
        return Run(row.name, contender, repeat, count, figures)

    def command(self, row: Row, contender: str, count: int) -> list[str]:
        peer = str(BENCHES / "peer")
        link = [] if self.hosts else [str(BENCHES / "on-link"), *row.link.split(), "--"]
        if contender == UNCHANGED or not contender.startswith(RINGWAY):
            numbers = [str(number) for number in (row.size, count) if number is not None]
            return [*link, peer, contender, str(row.ranks), row.scenario, *numbers]

        workload = (
            ["stream", *STREAM_OPTIONS[row.scenario]] if row.scenario in STREAM_OPTIONS else [row.scenario]
        )
        options = {"bytes": row.size, "count": count, "ranks": row.ranks, "depth": row.depth}
        words = [f"--{name}={value}" for name, value in options.items() if value is not None]
        pool = ["--buffers", "pool"] if contender == POOL or row.from_pool else []
        launcher = link or [peer, "launch", str(row.ranks)]
        return [*launcher, str(self.ringway), "bench", *workload, *words, *pool, "--json"]

    def _count(self, row: Row, earlier: Iterable[Run]) -> int:
        """Enough rounds for RUN_SECONDS, going by the contender's last run of this row, or by a guess."""
        size = row.size or 1
        figures = next((run.figures for run in reversed(list(earlier)) if run.figures), {})
        wire_seconds = size / (1e8 if self.hosts else 1e10 if row.shares_memory else 3e9)
        call_seconds = 2e-7 if row.shares_memory else 4e-6
        if row.scenario == "latency":
            round_seconds = 2 * (figures["p50_us"] * 1e-6 if figures else 2 * call_seconds + wire_seconds)
        elif row.scenario == "depth":
            round_seconds = 64e-9 * sum(figures.get(key, 4000) for key in row.keys)
        else:
            message_seconds = (
                1 / max(figures["msgs_per_s"], 1) if "msgs_per_s" in figures else call_seconds + wire_seconds
            )
            window = min(max(64 * MIB // size, 2), 64)
            round_seconds = message_seconds * window * (2 if row.scenario == "both" else 1)
        return max(3, round(RUN_SECONDS / round_seconds))


def build_ringway() -> Path:
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics"]
    command += ["--package=ringway-cli", "--package=ringway-mpi-*"]
    messages = map(
        json.loads, _output([*command, "--manifest-path", str(BENCHES.parent / "Cargo.toml")]).splitlines()
    )
    built = (Path(message["executable"]) for message in messages if message.get("executable"))
    return next(path for path in built if path.name == "ringway")


def parse_figures(output: str) -> dict[str, float]:
    """Reads the numbers in Ringway's "key":1.5 or in scenarios.c's key=1.5."""
    return {key: float(value) for key, value in re.findall(r'(\w+)(?:":|=)(\d+(?:\.\d+)?)(?=[,}\s])', output)}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _output(command: list[str]) -> str:
    try:
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    except subprocess.CalledProcessError as error:
        raise ComparisonError(f"{' '.join(command)} failed with status {error.returncode}") from None


def _run(command: list[str], environment: dict[str, str]) -> str:
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
    ) as process:
        try:
            output, errors = (
                text.decode(errors="replace") for text in process.communicate(timeout=TIMEOUT_SECONDS)
            )
        except subprocess.TimeoutExpired:
            raise ComparisonError(f"still running after {TIMEOUT_SECONDS} s") from None
        finally:
            # A launcher that is asked first takes its ranks with it.
            for how in (signal.SIGTERM, signal.SIGKILL):
                if process.poll() is None:
                    os.killpg(process.pid, how)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(5)
    if process.returncode:
        raise ComparisonError(f"status {process.returncode}: {' '.join(errors.split())[-400:]}")
    return output
