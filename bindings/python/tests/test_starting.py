"""Settings, statistics, start-up by callback, the command and the examples."""

import inspect
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from datetime import timedelta
from pathlib import Path

import pytest

import ringway
from jobs import cannot_run, launch, run

ROOT = Path(__file__).parents[3]
EXAMPLES = Path(__file__).parents[1] / "examples"
MPIRUN_PERMISSIONS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def test_keywords_beat_variables_and_take_python_values(monkeypatch):
    monkeypatch.setenv("RINGWAY_SPIN", "7us")
    monkeypatch.setenv("RINGWAY_NAGLE", "off")
    found = ringway.settings(
        nagle=True,
        spin=None,
        peer_timeout=2.5,
        start_timeout=timedelta(minutes=1),
        memory_budget=4096,
        cores=[[0, 1], [2]],
        ports=range(7400, 7500),
        trace=Path("folder"),
        secret="not for show",
    )
    assert {name: astuple(setting) for name, setting in found.items() if setting.origin != "default"} == {
        "nagle": ("on", "the program"),
        "spin": ("7us", "RINGWAY_SPIN"),
        "peer_timeout": ("2.5s", "the program"),
        "start_timeout": ("60.000000s", "the program"),
        "memory_budget": ("4096", "the program"),
        "cores": ("0,1;2", "the program"),
        "ports": ("7400-7499", "the program"),
        "trace": ("folder", "the program"),
        "secret": ("(hidden)", "the program"),
    }


def test_a_number_is_in_seconds_for_a_duration_and_keeps_its_digits_elsewhere():
    found = ringway.settings(spin=3 * 1e-5, rto_min=0.1, start_timeout=5, bulk_lanes=5, job=2**70 + 1)
    values = [found[name].value for name in ("spin", "rto_min", "start_timeout", "bulk_lanes", "job")]
    assert values == ["0.00003s", "0.1s", "5s", "5", str(2**70 + 1)]


def test_compute_cores_pins_the_thread_that_calls_init():
    def pinned():
        with ringway.init(rank=0, size=1, compute_cores=[cpu]):
            return os.sched_getaffinity(0)

    cpu = max(os.sched_getaffinity(0))
    with ThreadPoolExecutor() as thread:
        assert thread.submit(pinned).result() == {cpu}


def test_a_lone_list_of_cores_is_for_one_local_rank_as_in_the_file():
    with pytest.raises(ringway.ConfigError, match="2 ranks, but there are lists for 1"):
        ringway.init(rank=0, size=1, local_size=2, cores=[[0]])


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"memory_buget": 1}, "memory_budget"),
        ({"progress_threads": 0}, 'progress_threads = "0"'),
        ({"peer_timeout": -1}, "peer_timeout"),
        ({"trace": 0}, 'trace = "0"'),
        ({"cores": {0: 1}}, "not dict"),
    ],
)
def test_a_wrong_setting_is_named(settings, complaint):
    with pytest.raises(ringway.ConfigError, match=complaint):
        ringway.init(**settings)


def test_statistics_show_the_settings_and_the_queues():
    with ringway.init(rank=0, size=1, backend="epoll", memory_budget="1MiB") as world:
        request = world.irecv_bytes()
        stats = world.stats()
        assert (stats["backend"], stats["memory_budget_bytes"], stats["pending_requests"]) == (
            "epoll",
            1 << 20,
            1,
        )
        assert repr(request) == "<ringway.Request in flight>" and repr(world) == "<ringway.World rank 0 of 1>"


def test_what_goes_wrong_in_an_allgather_is_raised():
    with pytest.raises(ZeroDivisionError):
        ringway.init(allgather=lambda own: 1 / 0, rank=0, size=1)
    for allgather in (lambda own: [own, own]), (lambda own: own), (lambda own: None):
        with pytest.raises(ringway.InvalidArgument, match="allgather must return a list of 1 bytes"):
            ringway.init(allgather=allgather, rank=0, size=1)
    with pytest.raises(ringway.InvalidArgument, match="size = None"):
        ringway.init(allgather=lambda own: [own], rank=0)
    with pytest.raises(ringway.StartupError, match="less than size"):
        ringway.init(allgather=lambda own: [own], rank=1, size=1)


def mpirun(size, *arguments):
    if shutil.which("mpirun") is None:
        cannot_run("it needs mpirun")
    command = [ROOT / "benches/on-link", "--", "mpirun", "-n", size, sys.executable, *arguments]
    return run(*command, **MPIRUN_PERMISSIONS)


def test_the_mpi4py_example_runs_under_mpirun():
    job = mpirun(3, EXAMPLES / "from_mpi4py.py")
    assert job.returncode == 0 and "[6.0, 6.0, 6.0]" in job.stdout, job.stderr


def test_one_rank_s_wrong_setting_fails_the_others_too():
    program = """if True:
        import ringway
        from mpi4py.MPI import COMM_WORLD as comm
        try:
            spin = ["0", "fast"][comm.rank]
            ringway.init(allgather=comm.allgather, rank=comm.rank, size=comm.size, spin=spin)
        except ringway.Error as error:
            errors = comm.gather(type(error).__name__)
            comm.rank or print(errors)
    """
    job = mpirun(2, "-c", program)
    assert job.stdout == "['StartupError', 'ConfigError']\n", job.stderr


def test_a_rank_that_exits_leaves_the_job_before_mpi_waits_for_the_others():
    program = """if True:
        import ringway
        from mpi4py.MPI import COMM_WORLD as comm
        world = ringway.init(allgather=comm.allgather, rank=comm.rank, size=comm.size)
        try:
            comm.rank and world.recv_bytes(0)
        except ringway.PeerClosed:
            print("closed")
    """
    job = mpirun(2, "-c", program)
    assert (job.returncode, job.stdout) == (0, "closed\n"), job.stderr


def test_the_farm_example_counts_primes():
    job = launch(3, EXAMPLES / "farm.py", 5)
    assert job.returncode == 0 and job.stdout.startswith("9592 primes below 100000"), job.stderr


def test_the_farm_example_deals_a_lost_worker_s_task_again():
    program = f"""if True:
        import os, sys
        sys.path.insert(0, {str(EXAMPLES)!r})
        import farm
        if os.environ["RINGWAY_RANK"] == "2":
            farm.count_primes = lambda _: os._exit(9)
        farm.main()
    """
    job = launch(3, "-c", program, 5)
    assert job.stdout.startswith("9592 primes") and "rank 2 is lost" in job.stderr


def test_the_command_starts_its_own_ranks_and_gives_exit_codes():
    command = Path(sys.executable).with_name("ringway")
    bench = run(command, "bench", "latency", "--bytes", 8, "--count", 10, "--json")
    assert bench.returncode == 0 and json.loads(bench.stdout)["p50_us"] > 0, bench.stderr
    assert run(command, "--version").stdout == f"ringway {ringway.__version__}\n"
    assert run(command, "run", "-n", 1, "--", "sh", "-c", "exit 7").returncode == 7
    assert run(command, "no-such-command").returncode == 2


def test_everything_public_has_a_docstring():
    for name in set(ringway.__all__) - {"ANY_SOURCE", "ANY_TAG"}:
        public = getattr(ringway, name)
        assert public.__doc__, name
        if isinstance(public, type) and not issubclass(public, BaseException):
            members = [name for name, member in inspect.getmembers(public) if not member.__doc__]
            assert [name for name in members if not name.startswith("_")] == []


def test_the_benchmark_measures_every_target():
    script = ROOT / "benches/python_targets.py"
    command = [ROOT / "benches/on-link", "--", sys.executable, script, "--rounds=1", "--scale=0.01", "--json"]
    job = run(*command, **MPIRUN_PERMISSIONS)
    rows = [json.loads(line) for line in job.stdout.splitlines() if line.startswith("{")]
    assert len(rows) == 7 and all(row["ringway"] > 0 for row in rows), job.stderr
