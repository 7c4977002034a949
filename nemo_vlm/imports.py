"""Shortens the imports of large libraries, which are most of a short command's time."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Keeps the collector from walking over the many lasting objects that an import creates."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # what others have frozen must stay so
            gc.freeze()
            gc.unfreeze()  # into the oldest generation, which is seldom collected
        gc.enable()


@contextmanager
def hiding(package: str) -> Iterator[None]:
    """Makes importing `package` fail in the block, so a library skips that optional dependency."""
    imported, sys.modules[package] = sys.modules.get(package), None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]
        if imported:
            sys.modules[package] = imported
