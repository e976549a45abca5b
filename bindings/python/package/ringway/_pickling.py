"""Pickling with large buffers out of band."""

import pickle
from typing import Any

from ._ringway import Channel

# A smaller buffer is cheaper to copy than to send as a message of its own.
_OUT_OF_BAND_BYTES = 1 << 16

# An object up to this size is one message, so that it can leave before its receive is posted. With its header
# it fits the default eager limit.
_ONE_MESSAGE_BYTES = (256 << 10) - 64


def dump(value: object) -> tuple[bytes, list[bytes | memoryview]]:
    """Returns the pickle and its large buffers, or nothing and both, if the pickle is large itself."""
    parts: list[bytes | memoryview] = []
    room_bytes = _ONE_MESSAGE_BYTES

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        nonlocal room_bytes
        view = buffer.raw()
        if view.nbytes < max(_OUT_OF_BAND_BYTES, room_bytes) or len(parts) == Channel.MAX_PARTS - 1:
            room_bytes -= view.nbytes
            return True
        parts.append(view)
        return False

    stream = pickle.dumps(value, protocol=5, buffer_callback=is_in_band)
    return (stream, parts) if len(stream) <= _ONE_MESSAGE_BYTES else (b"", [stream, *parts])


def load(parts: list[memoryview]) -> Any:
    """Arrays in the result use the parts' memory as it is."""
    return pickle.loads(parts[0], buffers=parts[1:])
