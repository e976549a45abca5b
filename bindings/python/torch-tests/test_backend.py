"""The back end for PyTorch, against Gloo. `tests/run torch` installs what it needs."""

import subprocess
import sys
from pathlib import Path

import pytest

RANKS = Path(__file__).with_name("ranks.py")


def torchrun(size, *arguments):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={size}",
        *arguments,
    ]
    job = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert job.returncode == 0, job.stderr
    return job.stdout


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("case", ["calls_agree_with_gloo", "models_learn_the_same_weights"])
def test_against_gloo(size, case):
    torchrun(size, RANKS, case)


@pytest.mark.parametrize(
    "case",
    [
        "groups_objects_and_futures_work",
        "tensors_need_no_conversion",
        "memory_in_flight_is_never_freed",
        "a_tensor_can_be_resized_once_its_operation_has_ended",
        "compiled_and_checkpointed_models_learn_the_same_weights",
        "a_monitored_barrier_names_the_absent",
        "a_group_splits",
        "a_wait_times_out",
        "a_refused_call_fails_on_every_rank_and_the_next_one_works",
    ],
)
def test_on_three_ranks(case, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    torchrun(3, RANKS, case)


def test_a_monitored_barrier_needs_no_budget(monkeypatch):
    monkeypatch.setenv("RINGWAY_MEMORY_BUDGET", "0")
    torchrun(3, RANKS, "a_monitored_barrier_names_the_absent")


def test_a_dead_rank_is_named_in_the_others():
    """torchrun would end them first."""
    rank = f'RANK=$RINGWAY_RANK exec "$0" "{RANKS}" a_dead_rank_is_named'
    launcher = [sys.executable, "-m", "ringway", "run", "-n", "3", "--keep-going", "--"]
    variables = ["env", "WORLD_SIZE=3", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=29500"]
    job = subprocess.run(
        [*launcher, *variables, "sh", "-c", rank, sys.executable], capture_output=True, text=True, timeout=200
    )
    assert job.stdout.count("named") == 2 and "rank 0 failed" not in job.stderr, job.stderr


def test_the_example_learns():
    first, *_, last = torchrun(2, RANKS.parent.parent / "examples/train.py").splitlines()
    assert float(last.split()[-1]) < float(first.split()[-1]) / 10
