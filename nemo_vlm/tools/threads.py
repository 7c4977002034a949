"""Calls users' functions on other threads, so that one that hangs can be left behind."""

import asyncio
import ctypes
import inspect
import os
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from functools import cache
from queue import SimpleQueue
from time import monotonic
from typing import Any

_MAX_SECONDS = 1e9  # a lock cannot wait for an infinite time
_GRACE_SECONDS = 1.0  # for the event loop to show that a cancelled call has not blocked it


class CallFailed(Exception):
    """Raised when a user's function raises or takes too long. Its text is for the model to read."""


class CallThread:
    """Runs functions one at a time on one thread, as SQLite's and browsers' clients require.

    Attributes:
        timed_out: Whether a call has passed its time limit, and so may still be running.
    """

    def __init__(self) -> None:
        self.timed_out = False
        self._start()

    def call(self, function: Callable[[], Any], timeout: float) -> Any:
        """Returns the function's result, awaited if it is `async`, or raises `CallFailed`."""
        timeout = min(timeout, _MAX_SECONDS)
        deadline, future = monotonic() + timeout, Future[Any]()
        self._jobs.put((function, future))
        if not wait([future], timeout).done:
            self._abandon()
            future = Future()  # the old one may still get the thread's `SystemExit`
        elif not future.exception() and inspect.isawaitable(awaitable := future.result()):
            future = _await(awaitable, deadline - monotonic())
        if future.cancelled() or not future.done():
            self.timed_out = True
            raise CallFailed(f"No result came within {timeout:g} seconds.")
        if error := future.exception():
            raise CallFailed(str(error) or type(error).__name__) from error
        return future.result()

    def _start(self) -> None:
        self._jobs: SimpleQueue = SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=(self._jobs,), daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._jobs.put, None)

    def _abandon(self) -> None:
        """Starts a new thread. The old one gets a `SystemExit` as soon as it runs Python code."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
        )
        self._stop()
        self._start()


def _serve(jobs: SimpleQueue) -> None:
    while job := jobs.get():
        function, future = job
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        del job, function, future


def _await(awaitable: Awaitable[Any], timeout: float) -> Future[Any]:
    """Runs an awaitable on the event loop, and returns its future, cancelled if time ran out."""

    async def guarded() -> Any:
        try:
            return await awaitable
        except (SystemExit, KeyboardInterrupt) as error:  # these would stop the loop
            raise CallFailed(str(error) or type(error).__name__) from error

    loop = event_loop()
    future = asyncio.run_coroutine_threadsafe(guarded(), loop)
    if not wait([future], timeout).done and future.cancel():
        is_free = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop)
        if not wait([is_free], _GRACE_SECONDS).done and loop is event_loop():
            event_loop.cache_clear()  # a call blocks it, so later ones get a new loop
    return future


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """Returns one loop for all tools and rewards, as a client that they keep is tied to a loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


os.register_at_fork(after_in_child=event_loop.cache_clear)  # a fork lacks the loop's thread
