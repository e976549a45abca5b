"""Keeps ``torch.compile`` out of the back end. It would trace whatever Python code C++ calls."""

from inspect import isfunction
from typing import TypeVar

import torch

_Class = TypeVar("_Class", bound=type)


def never_compiled(cls: _Class) -> _Class:
    """Covers the methods that PyTorch can call: the public ones, and those that it has itself."""
    for name, method in list(vars(cls).items()):
        if isfunction(method) and (not name.startswith("_") or hasattr(cls.__bases__[0], name)):
            setattr(cls, name, torch.compiler.disable(method))
    return cls
