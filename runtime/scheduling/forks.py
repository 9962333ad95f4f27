"""A forked child inherits a back end without its threads. Freeing it would wait for them for ever, so it never is."""

import ctypes
import os
import weakref

_alive: weakref.WeakSet[object] = weakref.WeakSet()


def never_free_in_a_child(owner: object) -> None:
    _alive.add(owner)


def _keep_inherited() -> None:
    for owner in _alive:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # a global list would be cleared as Python exits


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited)
