"""Runs a test's body as the ranks of a real job. Run as a program, it is one of those ranks."""

import importlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import pytest

import ringway

PATIENCE_S = 120


def run(*command: object, **variables: str) -> subprocess.CompletedProcess[str]:
    """Runs a program with none of the caller's settings."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RINGWAY_")}
    words = [str(word) for word in command]
    return subprocess.run(
        words, env=environment | variables, capture_output=True, text=True, timeout=PATIENCE_S, check=False
    )


def launch(size: int, *arguments: object, **variables: str) -> subprocess.CompletedProcess[str]:
    """Runs Python with these arguments as every rank. One that fails does not end the others."""
    launcher = [sys.executable, "-m", "ringway", "run", "-n", size, "--keep-going", "--"]
    return run(*launcher, sys.executable, *arguments, **variables)


def ranks(size: int, *, dying: int | None = None, joined: bool = True) -> Callable[..., Callable[[], None]]:
    """Makes a test of a function that every rank calls, with its world or, if not `joined`, its rank."""

    def decorate(body: Callable[..., None]) -> Callable[[], None]:
        def test() -> None:
            with tempfile.TemporaryDirectory() as folder:
                job = launch(size, __file__, body.__module__, body.__name__, JOB_FOLDER=folder)
                passed = [rank for rank in range(size) if Path(folder, f"passed-{rank}").exists()]
            assert passed == [rank for rank in range(size) if rank != dying], job.stderr
            assert dying is not None or (job.returncode, job.stderr) == (0, "")

        vars(test).update(body=body, joined=joined)
        return test

    return decorate


def announce(event: str) -> None:
    """Tells the other ranks something without Ringway."""
    Path(os.environ["JOB_FOLDER"], event).touch()


def expect(event: str) -> None:
    eventually(Path(os.environ["JOB_FOLDER"], event).exists)


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S / 2
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def interrupted(call: Callable[[], object], after_s: float = 0.3) -> KeyboardInterrupt:
    """Makes a call that cannot end by itself, and presses Ctrl-C."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(after_s, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    with pytest.raises(KeyboardInterrupt) as caught:
        call()
    timer.join()
    return caught.value


def unreceived(comm: ringway.Comm) -> list[object]:
    """The messages that wait at this rank, on any communicator, but for those of collectives."""
    return [messages for messages in comm.stats()["unexpected"] if not messages["collective"]]


@contextmanager
def stopped(pid: int) -> Iterator[None]:
    """Keeps every thread of another rank from running."""

    def is_stopped(task: Path) -> bool:
        return (task / "stat").read_text().rpartition(") ")[2].startswith("T")

    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: all(map(is_stopped, Path(f"/proc/{pid}/task").iterdir())))
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def cannot_run(reason: str) -> NoReturn:
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


if __name__ == "__main__":
    test = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    rank = int(os.environ["RINGWAY_RANK"])
    if test.joined:
        with ringway.init() as world:
            test.body(world)
    else:
        test.body(rank)
    announce(f"passed-{rank}")
