"""Work spread over this machine's cores, with progress shown."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

import numpy as np

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.progress import progress

Task = TypeVar("Task")
Result = TypeVar("Result")

_MOST_WORKERS = 32
_ALONE_SECONDS = 0.5  # work that ends sooner is not worth a fork, or a word

_work: Callable[[int], Any]  # set in a worker, which inherits it instead of unpickling it


def split_work(items: np.ndarray) -> list[np.ndarray]:
    """Enough tasks to keep every core busy and the bar moving, and one at least."""
    size = min(max(len(items) // 200, 16), 2000)
    return [items[start : start + size] for start in range(0, max(len(items), 1), size)]


def parallel_map(
    function: Callable[[Task], Result],
    tasks: Sequence[Task],
    sizes: Sequence[int],
    label: str | None,
    unit: str = "records",
) -> Iterator[Result]:
    """Results in order. Progress is counted in `sizes`; without a label it is not shown."""
    done, began = 0, time.monotonic()
    while done < len(tasks) and time.monotonic() - began < _ALONE_SECONDS:
        yield function(tasks[done])
        done += 1
    if done == len(tasks):
        return
    with progress(label, sum(sizes), unit) as advance:
        advance(sum(sizes[:done]))
        results = _in_workers(lambda place: function(tasks[place]), range(done, len(tasks)))
        for result, size in zip(results, sizes[done:], strict=True):
            advance(size)
            yield result


def _in_workers(work: Callable[[int], Result], places: range) -> Iterator[Result]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    workers = min(cores, len(places), _MOST_WORKERS)
    if workers < 2 or multiprocessing.current_process().daemon:
        yield from map(work, places)
        return
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (work, os.getpid()))
    try:
        yield from pool.map(_run, places)
    except BrokenProcessPool:
        raise UserError(
            "A process that was reading the data was killed, most likely for lack of memory. "
            "Lower data.limits.image_megapixels or data.limits.record_mb, or give the job more."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(work: Callable[[int], Any], parent: int) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _run(place: int) -> Any:
    return _work(place)
