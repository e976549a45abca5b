#!/usr/bin/env python3
"""Times Debian's NetPIPE and ScaLAPACK on Ringway and on conda-forge's MPICH, in turn.

    benches/on-link -- benches/mpi_programs.py RINGWAY [REPEATS OF NETPIPE]

RINGWAY is a command that has its MPI libraries. It needs `benches/peer install mpich`, and Debian's
netpipe-mpich2 and scalapack-mpi-test. For `xdlu` MPICH is told to yield, since it otherwise takes minutes.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

MPICH = Path(os.environ.get("MPICH_PREFIX", Path.home() / ".cache/mpi-peers/mpich"))
TESTERS = next(Path("/usr/lib").glob("*/scalapack/mpich-tests"))
YIELDING = {"MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1", "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "16"}
OVER_TCP = {"RINGWAY_SHARED_MEMORY": "off", "MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi"}
NETWORK = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
#: A size in bytes, and how many round trips to time.
NETPIPE = [(8, 20_000), (4096, 10_000), (1 << 16, 2000), (1 << 20, 200), (1 << 23, 30)]


def run(library: str, ranks: int, command: list[str], variables: dict[str, str]) -> float:
    """Gives the seconds that the job has taken."""
    start = [RINGWAY, "run", "--mpi"]
    if library == "MPICH":
        binding = "core" if ranks <= len(os.sched_getaffinity(0)) else "none"
        start = [str(MPICH / "bin/mpiexec"), "-launcher", "fork", "-hosts", "127.0.0.1", "-bind-to", binding]
        variables = {**variables, "LD_LIBRARY_PATH": os.getcwd(), **NETWORK}
    began, environment = time.monotonic(), {**os.environ, "OPENBLAS_NUM_THREADS": "1", **variables}
    subprocess.run(
        [*start, "-n", str(ranks), *command],
        env=environment,
        capture_output=True,
        stdin=subprocess.DEVNULL,
        check=True,
        timeout=120,
    )
    seconds = time.monotonic() - began
    print(f"{library}: {' '.join(command)}: {seconds:.1f} s", file=sys.stderr)
    return seconds


def half_trip_us(library: str, size: int, count: int, variables: dict[str, str]) -> float:
    run(library, 2, ["NPmpich2", "-p", "0", "-l", str(size), "-u", str(size), "-n", str(count)], variables)
    megabits = float(Path("np.out").read_text().split()[1])
    return 8 * size / (megabits * 2**20) * 1e6


def main() -> None:
    shutil.copy(TESTERS / "LU.dat", ".")
    # Debian's programs ask for the libraries by other names.
    Path("libmpich.so.12").symlink_to(MPICH / "lib/libmpi.so.12")
    Path("libmpichfort.so.12").symlink_to(MPICH / "lib/libmpifort.so.12")
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for library in ["Ringway", "MPICH"] * (int(sys.argv[2]) if sys.argv[2:] else 3):
        for lane, variables in ("shared memory", {}), ("TCP", OVER_TCP):
            for size, count in NETPIPE:
                times[f"NetPIPE, {lane}, {size} B, µs"][library].append(
                    half_trip_us(library, size, count, variables)
                )
    print("| | Ringway | MPICH | ratio |\n|---|---|---|---|")
    for row, both in times.items():
        show(row, median(both["Ringway"]), median(both["MPICH"]))
    show(
        "xdlu, 4 ranks, s",
        *(run(name, 4, [str(TESTERS / "xdlu")], YIELDING) for name in ("Ringway", "MPICH")),
    )


def show(row: str, ours: float, theirs: float) -> None:
    print(f"| {row} | {ours:.4g} | {theirs:.4g} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    RINGWAY = str(Path(shutil.which(sys.argv[1]) or sys.argv[1]).resolve())
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        main()
