"""Settings as keyword arguments."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from numbers import Integral, Real

from . import _ringway
from ._errors import ConfigError


@dataclass(frozen=True)
class Setting:
    """A setting's value as text. Its origin is ``default``, ``the program``, a variable or a file's line."""

    value: str
    origin: str


def settings(**overrides: object) -> dict[str, Setting]:
    """Returns every setting as ``init`` would take it from the same arguments. A secret is hidden."""
    return {name: Setting(value, origin) for name, value, origin in _ringway.settings(as_values(overrides))}


def as_values(given: Mapping[str, object]) -> list[tuple[str, str | float]]:
    """Gives each value as a number, or as its variable's text. ``None`` leaves a setting alone."""
    return [(name, _as_value(name, value)) for name, value in given.items() if value is not None]


def _as_value(name: str, value: object) -> str | float:
    # A float would lose digits of a longer integer, which may be a secret or a job's name.
    is_long = isinstance(value, Integral) and abs(int(value)) >= 2**53
    if isinstance(value, Real | Decimal) and not isinstance(value, bool) and not is_long:
        return float(value)
    return _as_text(name, value)


def _as_text(name: str, value: object) -> str:
    match value:
        case bool():
            return "on" if value else "off"
        case timedelta():
            return f"{value.total_seconds():.6f}s"
        case str():
            return value
        case bytes() | os.PathLike():
            return os.fsdecode(value)
        case range() if value and value.step == 1:
            return f"{value[0]}-{value[-1]}"
        case Mapping():
            raise ConfigError(f"{name}: expected text, a number or a list, not {type(value).__name__}")
        case Iterable():
            items = list(value)
            texts = [_as_text(name, item) for item in items]
            if not any(isinstance(item, list | tuple | set | range) for item in items):
                return ",".join(texts)
            # One list per local rank. Without its semicolon, a lone one would be shared among all of them.
            return ";".join(texts) + (";" if len(texts) == 1 else "")
        case _:
            return str(value)
