"""Our own programs: on both ABIs and both kinds of lane, and under each launcher."""

import subprocess

import pytest
from conftest import HERE, PREFIX, RINGWAY, SOURCES, fetched, job, run

LAUNCHERS = {
    "ringway": [RINGWAY, "run", "-n", 3, "--"],
    "hydra": ["mpiexec.mpich", "-hosts", "127.0.0.1", "-launcher", "fork", "-n", 3],
    "mpirun": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--host", "localhost:3", "-n", 3],
}


@pytest.mark.parametrize(
    ("ranks", "sharing"), [(1, "auto"), (2, "auto"), (5, "auto"), (2, "off"), (3, "off")]
)
def test_a_program_for_mpich_runs_unchanged(cases, ranks, sharing):
    output = job(ranks, cases, RINGWAY_SHARED_MEMORY=sharing)
    last = output.splitlines()[-1]
    assert last.startswith("Ringway ") and last.endswith(f"MPICH's ABI passed on {ranks} ranks")
    assert output.count("MPI_Win_create: Ringway does not have this call") == ranks


def test_a_program_for_the_standard_abi_runs_unchanged(build):
    mpich = fetched("mpich")
    program = build(
        "cc", "-DMPI_ABI", f"-I{mpich}/include", f"-L{mpich}/lib", f"-Wl,-rpath,{mpich}/lib", "-lmpi_abi"
    )
    assert job(3, program).endswith("the standard ABI passed on 3 ranks\n")


@pytest.mark.parametrize(("wrapper", "abi"), [("mpicc", "MPICH's"), ("mpicc_abi", "the standard")])
def test_what_our_wrapper_compiles_needs_no_loader(build, wrapper, abi):
    program = build(PREFIX / "bin" / wrapper, "-Wall", "-Wextra", "-Werror")
    assert run(RINGWAY, "run", "-n", 2, "--", program).endswith(f"{abi} ABI passed on 2 ranks\n")


def test_cmake_finds_it(tmp_path):
    sources = " ".join(f'"{source}"' for source in SOURCES)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(cases C CXX)\nfind_package(MPI 5.0 REQUIRED)\n"
        f"add_executable(cases {sources})\ntarget_link_libraries(cases MPI::MPI_C)\n"
    )
    run("cmake", "-S", tmp_path, "-B", tmp_path, f"-DMPI_HOME={PREFIX}")
    run("cmake", "--build", tmp_path)
    assert run(PREFIX / "bin/mpiexec", "-np", 2, tmp_path / "cases", "profiler").startswith("Ringway ")


def test_fortran_runs_on_its_own_wrappers(tmp_path):
    run("mpifort.mpich", HERE / "ranks.f90", "-o", "ranks", cwd=tmp_path)
    assert job(3, tmp_path / "ranks") == "Fortran passed\n"
    assert run(RINGWAY, "mpi", "--check", tmp_path / "ranks", status=1).split()[::5] == ["MPI_Win_fence"]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_each_launcher_starts_a_job_and_ends_it_with_the_cause(cases, launcher):
    start = [*LAUNCHERS[launcher], RINGWAY, "mpi", cases]
    assert "MPICH's ABI passed on 3 ranks" in run(*start, "ring")
    assert "rank 1: MPI_Abort was called with code 42" in run(*start, "ending_by_abort", status=42)
    first = next(
        line for line in run(*start, "ending_by_an_error", status=None).splitlines() if "ringway" in line
    )
    assert "rank 1: MPI_Send: rank 99 is not among the communicator's 3 (MPI_ERR_RANK)" in first


def test_a_death_ends_ranks_that_compute_even_if_the_launcher_would_not(cases):
    output = run(RINGWAY, "run", "-n", 2, "--keep-going", "--mpi", cases, "ending_by_a_death", status=None)
    assert "rank 0: rank 1 is lost" in output


def test_a_job_that_a_full_budget_has_stopped_names_the_setting(cases):
    command = ["timeout", "120", RINGWAY, "run", "-n", "2", "--mpi", cases, "ending_with_a_full_budget"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as stuck:
        line = stuck.stderr.readline()
        stuck.terminate()
    assert "RINGWAY_MEMORY_BUDGET" in line


@pytest.mark.parametrize("budget", ["16MiB", "0"])
def test_freed_receives_get_their_messages_though_the_link_is_slow(cases, budget):
    slow_link = [HERE.parents[2] / "benches/on-link", "--rate", "16mbit", "--"]
    ranks = [
        RINGWAY,
        "run",
        "-n",
        2,
        "--mpi",
        cases,
        "ending_with_freed_receives_whose_messages_are_still_to_come",
    ]
    output = run(*slow_link, *ranks, RINGWAY_SHARED_MEMORY="off", RINGWAY_MEMORY_BUDGET=budget)
    assert output.endswith("passed on 2 ranks\n")


def test_freed_receives_get_messages_that_are_held_for_lack_of_budget(cases):
    for _ in range(25):
        job(8, cases, "ending_with_freed_receives_from_any_source", RINGWAY_MEMORY_BUDGET="0")


def test_a_test_does_not_wait_for_the_answer_to_a_cancel(cases):
    output = job(2, cases, "ending_after_a_test_of_a_cancelled_buffered_send_to_a_stopped_rank")
    assert output.endswith("passed on 2 ranks\n")


def test_a_trace_is_written_as_for_any_program(cases, tmp_path):
    job(2, cases, "persistent", RINGWAY_TRACE=str(tmp_path))
    assert "2 ranks" in (report := run(RINGWAY, "trace", tmp_path)) and "more in collectives" in report


def test_check_names_what_is_lacking(cases):
    assert run(RINGWAY, "mpi", "--check", cases, status=1).split()[::5] == ["MPI_Win_create"]
    assert "has every call" in run(RINGWAY, "mpi", "--check", "NPmpich2")
    assert "not a compiled program" in run(RINGWAY, "mpi", "--check", HERE / "run", status=1)


def test_a_program_never_runs_on_another_mpi_unnoticed(tmp_path):
    (tmp_path / "main.c").write_text("#include <mpi.h>\nint main(void) { return MPI_Init(0, 0); }\n")
    run("mpicc.openmpi", "main.c", "-o", "foreign", cwd=tmp_path)
    assert "libmpi.so.40" in job(1, "sh", "-c", "./foreign", cwd=tmp_path, status=127)
    assert "libmpi.so.40" in run(RINGWAY, "mpi", "--check", tmp_path / "foreign", status=1)
    (tmp_path / "main.c").write_text(
        "int PMPI_Init(void) { return 0; }\nint main(void) { return PMPI_Init(); }\n"
    )
    run("cc", "main.c", "-o", "static", cwd=tmp_path)
    assert "another MPI linked into it" in job(1, tmp_path / "static", status=1)


def test_a_command_without_the_libraries_says_how_to_install_them(tmp_path):
    run("cp", RINGWAY, tmp_path)
    assert "bindings/mpi/install" in run(tmp_path / "ringway", "mpi", "true", status=1)
