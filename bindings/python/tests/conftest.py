import os
from collections.abc import Iterator

import pytest

import ringway


@pytest.fixture(autouse=True)
def no_settings(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in [name for name in os.environ if name.startswith("RINGWAY_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def world() -> Iterator[ringway.World]:
    """A job of one rank, which sends to itself."""
    world = ringway.init(rank=0, size=1)
    yield world
    world.abort()
