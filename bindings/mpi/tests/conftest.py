import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PREFIX = Path(os.environ["MPI_PREFIX"])
RINGWAY = PREFIX / "bin/ringway"
SOURCES = sorted(HERE.glob("*.c"))


def run(*command, status=0, timeout=300, cwd=None, **variables):
    """Gives all that the command has written. With a status of None, any failure will do."""
    done = subprocess.run(
        [str(word) for word in command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        timeout=timeout,
        cwd=cwd,
        env=os.environ | variables,
    )
    assert done.returncode != 0 if status is None else done.returncode == status, done.stdout[-6000:]
    return done.stdout


def job(ranks, *command, **options):
    return run(RINGWAY, "run", "-n", ranks, "--mpi", "--", *command, **options)


def fetched(name):
    """Something that `tests/run mpi` has installed."""
    path = Path(os.environ["CARGO_TARGET_DIR"]) / name
    if not path.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            f"{path} is missing: use `tests/run mpi`"
        )
    return path


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compiles the C cases with a compiler's command, once."""
    built = {}

    def with_compiler(*compiler):
        if compiler not in built:
            built[compiler] = tmp_path_factory.mktemp("cases") / "cases"
            run(compiler[0], "-pthread", *SOURCES, *compiler[1:], "-o", built[compiler])
        return built[compiler]

    return with_compiler


@pytest.fixture(scope="session")
def cases(build):
    """As somebody else has built them: for another MPI, which their run path names."""
    mpich = fetched("mpich")
    return build(
        "cc", f"-I{mpich}/include", f"-L{mpich}/lib", f"-Wl,--disable-new-dtags,-rpath,{mpich}/lib", "-lmpi"
    )
