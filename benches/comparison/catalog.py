"""What is measured, on whom, and what Ringway must reach."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

KIB, MIB = 1 << 10, 1 << 20

RINGWAY = "ringway"
#: A target is a ratio to the best of these, all over TCP, or in a row of one host to the best of the next.
PEERS = ("ompi", "ompi-thread", "ofi", "ucx")
HOST_PEERS = ("ompi-shm", "ompi-staged", "mpich-shm", "ucx-shm")
#: Ringway with one setting changed.
SETTINGS = {
    "ringway-copy": {"RINGWAY_ZERO_COPY": "never"},
    "ringway-zc": {"RINGWAY_ZERO_COPY": "always"},
    "ringway-nospin": {"RINGWAY_SPIN": "0"},
    "ringway-epoll": {"RINGWAY_BACKEND": "epoll"},
    "ringway-slowrto": {"RINGWAY_RTO_MIN": "kernel"},
    "ringway-roomy": {"RINGWAY_MEMORY_BUDGET": "512MiB"},
}
POOL, SHARED_MEMORY, OLD_KERNEL = "ringway-pool", "ompi-shm", "ringway-slowrto"
#: scenarios.c as it is built for MPICH, on Ringway's MPI library.
UNCHANGED = "ringway-mpi"
CONTENDERS = (RINGWAY, *SETTINGS, POOL, UNCHANGED, *PEERS, "ofi-thread", *HOST_PEERS)

ODD_SIZES = (7, 100, 1001, 8193, 33_333, 65_537, 262_145, 3_000_001)
SWEEP_SIZES = tuple(sorted((*(1 << power for power in range(0, 27, 2)), *ODD_SIZES)))
DEPTHS = (100, 1000, 10_000, 100_000)
HIGHER_IS_BETTER = {"mb_per_s", "msgs_per_s", "overlap_pct"}


@dataclass(frozen=True)
class Row:
    """One workload with its arguments, as scenarios.c names them."""

    name: str
    scenario: str
    size: int | None
    #: The figures that matter.
    keys: tuple[str, ...]
    #: None is as many as take about half a second.
    count: int | None = None
    ranks: int = 2
    #: Options for on-link.
    link: str = ""
    depth: int | None = None
    peers: tuple[str, ...] = PEERS
    #: Contenders that run only on request.
    variants: tuple[str, ...] = ()
    #: Otherwise Ringway uses TCP, as the peers do.
    shares_memory: bool = False
    from_pool: bool = False
    #: Contenders that always run, besides Ringway and the peers.
    others: tuple[str, ...] = ()


@dataclass(frozen=True)
class Target:
    """A bound on a median, or on its ratio to the best peer's, a base row's or a base contender's."""

    row: str
    key: str
    bound: float
    absolute: bool = False
    base_row: str | None = None
    base_contender: str | None = None
    contender: str = RINGWAY

    def holds(self, value: float) -> bool:
        return value >= self.bound if self.key in HIGHER_IS_BETTER else value <= self.bound


def size_name(size: int) -> str:
    units = ((MIB, "MiB"), (10**6, "MB"), (KIB, "KiB"), (1, "B"))
    return next(f"{size // factor}{unit}" for factor, unit in units if size % factor == 0)


def latency(size: int) -> Row:
    variants = ("ringway-nospin", "ringway-epoll", SHARED_MEMORY)
    return Row(f"latency-{size_name(size)}", "latency", size, ("p50_us", "p99_us"), variants=variants)


def stream(size: int, scenario: str = "stream") -> Row:
    name = f"{scenario}-{size_name(size)}"
    if size < 64 * KIB:
        return Row(name, scenario, size, ("msgs_per_s",), variants=latency(size).variants)
    variants = ("ringway-copy", "ringway-zc", *latency(size).variants)
    variants += () if scenario == "fresh" else (POOL,)
    return Row(name, scenario, size, ("mb_per_s", "cpu_s_per_gb"), variants=variants)


def on_host(row: Row) -> Row:
    """The same work through shared memory. MPICH never yields, so it is left out above two ranks."""
    peers = HOST_PEERS if row.ranks == 2 else HOST_PEERS[:2]
    return replace(row, name=f"host-{row.name}", peers=peers, variants=(), shares_memory=True)


def overlap(size: int, rate: str | None) -> Row:
    name = "-".join(filter(None, ("overlap", size_name(size), rate)))
    link = f"--rate {rate}" if rate else ""
    keys = ("overlap_pct", "transfer_ms")
    return Row(name, "overlap", size, keys, count=9, link=link, variants=("ringway-copy", "ringway-epoll"))


Entry = tuple[Row, list[Target]]
IDLE = Row("idle", "idle", None, ("cpu_pct",), count=2, variants=("ringway-epoll",))
RENDER = Row("render", "render", KIB, ("p99_ms", "p50_ms"), count=300, ranks=37, peers=("ompi",))
LOSSY_RENDER = replace(RENDER, link="--rate 1gbit --loss 5", count=1000)
FLOOD = Row("flood", "flood", 2500, ("receiver_growth_mib", "sender_growth_mib"), count=400_000)


def _ratios(row: Row, **bounds: float) -> Entry:
    return row, [Target(row.name, key, bound) for key, bound in bounds.items()]


def _ceiling(row: Row, bound: float) -> Entry:
    return row, [Target(row.name, key, bound, absolute=True) for key in row.keys]


def _headline(one_host: bool) -> Iterator[Entry]:
    yield _ratios(latency(8), p50_us=1.0, p99_us=1.0)
    yield _ratios(stream(25), msgs_per_s=10)
    yield _ratios(stream(2500), msgs_per_s=3)
    for row, targets in (
        _ratios(stream(64 * KIB), mb_per_s=1.2),
        _ratios(stream(MIB), mb_per_s=1.1),
        _ratios(stream(8 * MIB), mb_per_s=1.1, cpu_s_per_gb=1.0),
    ):
        yield row, [*targets, Target(row.name, "mb_per_s", 0.95, contender="ringway-copy")]

    overlaps = [(overlap(size, "1gbit" if one_host else None), 90) for size in (10**6, 10**7)]
    for row, percent in [*overlaps, (overlap(10**7, "10gbit"), 50)] if one_host else overlaps:
        hidden = Target(row.name, "overlap_pct", percent, absolute=True)
        yield row, [hidden, Target(row.name, "transfer_ms", 1.05)]
    yield _ceiling(IDLE, 0.1)
    yield _ceiling(FLOOD, 32)

    if one_host:
        # Above two ranks the other libraries are no better than Open MPI.
        render = replace(LOSSY_RENDER, variants=(OLD_KERNEL,))
        gather = replace(render, name="gather", scenario="gather", size=16 * KIB, count=400, ranks=22)
        gather = replace(gather, link="--rate 1gbit --switch-queue 128kb")
        lossy = replace(render, name="lossy-4KiB", scenario="latency", size=4 * KIB, count=1000, ranks=2)
        lossy = replace(lossy, link="--rate 1gbit --loss 100", keys=("p99_us", "p50_us"))
        for row, most in (render, 6), (gather, 8), (lossy, 2500):
            target = Target(row.name, row.keys[0], most, absolute=True)
            yield row, [target, replace(target, contender=OLD_KERNEL)]


def _collective_rows() -> Iterator[Row]:
    for scenario in ("allreduce", "broadcast"):
        for ranks in (2, 8):
            for size, count in ((8, 20_000 if ranks == 2 else 3000), (16 * MIB, 16)):
                name = f"{scenario}-{size_name(size)}-{ranks}ranks"
                yield Row(name, scenario, size, ("mean_us",), count=count, ranks=ranks, peers=("ompi",))


def _collectives(one_host: bool) -> Iterator[Entry]:
    yield from (_ratios(row, mean_us=1.0) for row in _collective_rows())
    row = overlap(10**7, "1gbit" if one_host else None)
    row = replace(row, name=f"broadcast-{row.name}", scenario="broadcast-overlap", peers=("ompi",))
    yield row, [Target(row.name, "overlap_pct", 90, absolute=True)]


def _habits() -> Iterator[Entry]:
    for scenario in ("fresh", "both"):
        for size in (25, 2500, 64 * KIB, MIB, 8 * MIB):
            yield stream(size, scenario), []


def _scaling() -> Iterator[Entry]:
    def flat(row: Row, base: Row, key: str) -> Target:
        return Target(row.name, key, 1 / 1.5 if key in HIGHER_IS_BETTER else 1.5, base_row=base.name)

    keys = ("posted_ns", "unexpected_ns")
    # The default budget holds some thousands of messages. The rest stay at the sender, unless there is room.
    roomy = ("ringway-roomy",)
    shallow, *deeper = (
        Row(f"depth-{depth}", "depth", 25, keys, depth=depth, peers=(), variants=roomy) for depth in DEPTHS
    )
    yield shallow, []
    for row in deeper:
        targets = [flat(row, shallow, key) for key in keys]
        yield row, [*targets, *(replace(target, contender=roomy[0]) for target in targets)]
    for alone in (latency(8), stream(25)):
        row = replace(alone, name=f"{alone.name}-200idle", ranks=202, peers=(), variants=())
        yield alone, []
        yield row, [flat(row, alone, row.keys[0])]
    yield _ceiling(replace(FLOOD, name="flood-tenfold", count=4_000_000, peers=()), 32)


def _sweep(slowest_latency: float, least_rate: float, place: Callable[[Row], Row]) -> Iterator[Entry]:
    for size in SWEEP_SIZES:
        yield _ratios(place(latency(size)), p50_us=slowest_latency)
        yield _ratios(place(stream(size)), **{stream(size).keys[0]: least_rate})


def _host() -> Iterator[Entry]:
    yield _ratios(on_host(latency(8)), p50_us=1.1)
    yield from (_ratios(on_host(stream(size)), msgs_per_s=1.0) for size in (25, 2500))
    yield from (_ratios(on_host(stream(size)), mb_per_s=0.95) for size in (64 * KIB, MIB, 8 * MIB))
    yield _ratios(on_host(replace(stream(8 * MIB), name="pool-8MiB", from_pool=True)), mb_per_s=1.2)
    yield _ceiling(replace(on_host(IDLE), peers=HOST_PEERS[:1]), 0.1)
    yield _ratios(on_host(replace(RENDER, keys=("p50_ms",), count=2000, ranks=16)), p50_ms=1.5)
    for row in _collective_rows():
        # Short ones are many times quicker here.
        count = 300_000 if (row.size, row.ranks) == (8, 2) else row.count
        yield _ratios(on_host(replace(row, count=count)), mean_us=1.0)


def _mpi() -> Iterator[Entry]:
    def unchanged(row: Row, bound: float, absolute: bool) -> Entry:
        row = replace(row, name=f"mpi-{row.name}", peers=(), variants=(), others=(UNCHANGED,))
        base = None if absolute else RINGWAY
        return row, [Target(row.name, row.keys[0], bound, absolute, base_contender=base, contender=UNCHANGED)]

    for row in (latency(8), *(stream(size) for size in (25, 2500, 64 * KIB, 8 * MIB))):
        bound = 1.15 if row.scenario == "latency" else 0.9
        yield from (unchanged(placed, bound, absolute=False) for placed in (row, on_host(row)))
    for row, bound in (overlap(10**7, "1gbit"), 90), (IDLE, 0.1), (FLOOD, 32), (LOSSY_RENDER, 6):
        yield unchanged(row, bound, absolute=True)


@dataclass(frozen=True)
class Catalog:
    rows: dict[str, Row]
    groups: dict[str, list[str]]
    targets: list[Target]


def catalog(one_host: bool) -> Catalog:
    """Between hosts the link is real, so rows with an emulated one are left out or run without it."""
    entries = {
        "headline": _headline(one_host),
        "collectives": _collectives(one_host),
        "habits": _habits(),
        "scaling": _scaling(),
        "sweep": _sweep(1.1, 1.0, lambda row: row),
    }
    if one_host:
        entries |= {"host": _host(), "host-sweep": _sweep(1 / 0.9, 0.9, on_host), "mpi": _mpi()}
    found = Catalog({}, {}, [])
    for group, members in entries.items():
        for row, targets in members:
            found.rows.setdefault(row.name, row)
            found.groups.setdefault(group, []).append(row.name)
            found.targets.extend(targets)
    return found
