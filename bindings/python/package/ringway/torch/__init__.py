"""A back end for ``torch.distributed``, for dense tensors on the CPU. Importing this module registers it::

import torch.distributed, ringway.torch

torch.distributed.init_process_group("ringway")
"""

from torch.distributed import Backend

from ._group import ProcessGroup, create
from ._identity import NAME

__all__ = ["ProcessGroup", "register"]


def register() -> None:
    """Makes the name "ringway" known. Newer releases of PyTorch call this themselves when they meet it."""
    if not hasattr(Backend, NAME.upper()):
        Backend.register_backend(NAME, create, extended_api=True, devices=["cpu"])


register()
