"""Keeps child processes from outliving their parent."""

import ctypes
import os
import signal
import sys
import threading
import time

_PR_SET_PDEATHSIG = 1


def end_with_parent(parent: int) -> None:
    """Ends the calling process when its parent ends, even if that is killed.

    `parent` is the parent's id from before the fork, because it may have ended already.
    """
    # Linux's signal also ends a child that is stopped or holds the GIL. But it is sent when the
    # forking thread ends, so it suits only a child of the main thread. A fork keeps that name.
    if sys.platform == "linux" and threading.current_thread().name == "MainThread":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
