"""What PyTorch asks a process group about itself. The inherited answers need a back end in C++."""

from __future__ import annotations

from typing import Any, Final

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

NAME: Final = "ringway"


class Identity(dist.ProcessGroup):
    """A group's names, devices and store. It is its own back end."""

    supports_coalescing = False
    supports_splitting = True

    def __init__(self, rank: int, size: int, name: str, store: Store) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._name, self._description, self._store = name, "", store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)

    def get_group_store(self) -> Store:
        return self._store

    def eager_connect_single_device(self, device: torch.device) -> None:
        """Lanes open when they are first used."""

    @property
    def _device_types(self) -> list[torch.device]:
        """Checkpoints need the CPU here. A group that is still being made must name none, or PyTorch
        attaches a recorder that needs a back end in C++."""
        return [torch.device("cpu")] if self in dist.distributed_c10d._world.pg_map else []

    def _get_backend(self, device: torch.device) -> Any:
        return self
