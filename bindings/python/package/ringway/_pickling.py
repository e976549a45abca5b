"""Pickling with large buffers out of band. Only ``load`` unpickles, and only for an object receive."""

import pickle
from typing import Any

from ._ringway import Channel

# A smaller buffer is cheaper to copy than to send as a message of its own.
_OUT_OF_BAND_BYTES = 1 << 16


def dump(value: object) -> tuple[bytes, list[memoryview]]:
    """Returns the pickle and its large buffers, or nothing and both, if the pickle is large itself."""
    parts: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes < _OUT_OF_BAND_BYTES or len(parts) == Channel.MAX_PARTS - 1:
            return True
        parts.append(view)
        return False

    stream = pickle.dumps(value, protocol=5, buffer_callback=is_in_band)
    return (stream, parts) if len(stream) < _OUT_OF_BAND_BYTES else (b"", [memoryview(stream), *parts])


def load(parts: list[memoryview]) -> Any:
    """Arrays in the result use the parts' memory as it is."""
    return pickle.loads(parts[0], buffers=parts[1:])
