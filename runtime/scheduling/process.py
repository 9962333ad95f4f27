"""Keep a back end safe when the process exits or forks."""

import atexit
import ctypes
import os
import threading
import weakref
from contextlib import AbstractContextManager, nullcontext


class _ExitGate:
    """Counts the daemon threads that are inside a back end. Once it is closed, a thread that enters waits for ever.

    As Python exits, it ends each daemon thread that asks for the GIL. If the thread is returning from C++, as in every
    back end, that aborts the process.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._inside: list[int] = []  # the threads' ids, once for each time that they have entered
        self._is_closed = False

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: not self._is_closed or thread in self._inside)
            self._inside.append(thread)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._inside.remove(threading.get_ident())
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._inside)


class _LastExitHandler:
    """Closes the gate after all of the program's own exit handlers, which may still need a Decoder.

    `atexit` cannot run a handler last. But it drops its handlers once it has run them all, and that frees this object.
    """

    def __init__(self) -> None:
        self._is_exiting = False  # multiprocessing drops the handlers in a new child too, without running them

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:
            _gate.close()


_gate = _ExitGate()
_NO_GATE = nullcontext()
_alive: weakref.WeakSet[object] = weakref.WeakSet()


def delaying_exit() -> AbstractContextManager[None]:
    """Make the program's exit wait for the block. Python waits for every thread but a daemon thread by itself."""
    return _gate if threading.current_thread().daemon else _NO_GATE


def never_free_in_a_child(owner: object) -> None:
    """Keep a forked child from freeing a back end, which would wait for ever for threads that the child lacks."""
    _alive.add(owner)


def _start_child() -> None:
    _gate.reset()
    for owner in _alive:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # a global list would be cleared as Python exits


atexit.register(_LastExitHandler())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_child)
