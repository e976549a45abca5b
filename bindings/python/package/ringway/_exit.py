"""Leaving the job when the process ends: status 0 is a clean close, and any other end is a loss.

The extension module does that once the interpreter has finished, when the C library tells it the status.
These hooks are for the ends at which that would be too late, or would not happen, and for those whose status
is known sooner: the interpreter's finalizers may free memory that a request still uses.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
from contextlib import suppress
from opcode import opname
from traceback import walk_stack
from typing import TYPE_CHECKING

from ._errors import Error

if TYPE_CHECKING:
    from types import FrameType

    from ._world import World

# A world lives until it is closed, whoever still refers to it: its communicators and requests need it.
open_worlds: list[World] = []

# The outermost frame of the main thread, if that runs the whole program.
_program: FrameType | None = None


def watch_over(world: World) -> None:
    """Has the end of the process close or abort a world that is still open."""
    global _program
    open_worlds.append(world)
    stack = _main_stack()
    if stack and stack[-1].f_code.co_name in ("<module>", "_run_module_as_main"):
        _program = stack[-1]
    child = _multiprocessing_child(stack)
    # Python joins its threads before it exits, and one that waits for a peer ends only if this rank aborts.
    # Only this hook comes earlier. It is refused once the joining has begun.
    with suppress(AttributeError, RuntimeError):
        threading._register_atexit(_abort_if_failed, child)  # type: ignore[attr-defined]
    if child is not None:
        # A forked child ends in os._exit, and runs nothing before that but these finalizers.
        from multiprocessing.util import Finalize

        Finalize(None, _abort_if_failed, (child,), exitpriority=sys.maxsize)
        Finalize(None, _close_all, exitpriority=-sys.maxsize)


def is_failure(error: BaseException | None) -> bool:
    """Whether this exception, if nothing caught it, would give a status other than 0."""
    if isinstance(error, SystemExit):
        return not (error.code is None or (isinstance(error.code, int) and error.code == 0))
    return error is not None


def _main_stack() -> list[FrameType]:
    """The frames of the main thread, from the innermost on."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    return [frame for frame, _ in walk_stack(innermost)] if innermost else []


def _multiprocessing_child(stack: list[FrameType]) -> FrameType | None:
    """In a child of ``multiprocessing``, the frame that calls the target and works out the status."""
    process = sys.modules.get("multiprocessing.process")
    if process is None or process.parent_process() is None:
        return None
    # Those further out are of the processes that this one was forked from.
    return next((frame for frame in stack if frame.f_code is process.BaseProcess._bootstrap.__code__), None)


def _has_failed(child: FrameType | None) -> bool:
    if child is not None:
        # In Python 3.11 the finalizers run before the status is set, while the target's exception unwinds.
        status = child.f_locals.get("exitcode")
        return is_failure(sys.exception()) if status is None else bool(status != 0)
    # Debuggers and test runners set this too, but only a fatal one has passed the outermost frame.
    traceback = getattr(sys, "last_traceback", None)
    return traceback is not None and traceback.tb_frame.f_back is None and not hasattr(sys, "ps1")


def _abort_if_failed(child: FrameType | None) -> None:
    if open_worlds and _has_failed(child):
        for world in open_worlds[::-1]:
            world.abort()


def _close_all() -> None:
    for world in open_worlds[::-1]:
        try:
            world.close()
        except Error as error:
            print(f"ringway: rank {world.rank}: {error}", file=sys.stderr)


def _has_returned(program: FrameType | None) -> bool:
    """Whether it ran to its end, which gives status 0. At a prompt each statement looks like a program."""
    if program is None or hasattr(sys, "ps1"):
        return False
    return opname[program.f_code.co_code[program.f_lasti]].startswith("RETURN_")


def _is_mpi_active() -> bool:
    """mpi4py finalizes before the status is known, and waits there for ranks that may need this one."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()


def _close_before_finalizers() -> None:
    global _program
    # The frame holds the program's variables, which must be finalized as usual.
    program, _program = _program, None
    if _has_returned(program) or _is_mpi_active():
        _close_all()


atexit.register(_close_before_finalizers)
os.register_at_fork(after_in_child=open_worlds.clear)
