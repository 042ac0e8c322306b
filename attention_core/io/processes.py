"""Worker processes that use one thread each, leave Ctrl-C to their parent, and end with it."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import psutil
from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor, process_executor

ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def usable_cores() -> int:
    """Count the cores, up to OMP_NUM_THREADS. So a worker has one, and starts no workers."""
    if multiprocessing.current_process().daemon:
        return 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(min(cpu_count(), int(limit)) if limit.isdecimal() else cpu_count())


def started_pool(count: int) -> Any:
    """Start the workers. They inherit an ignored Ctrl-C, so they ignore it even while starting."""
    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN) if is_main else None
    try:
        pool = ProcessPoolExecutor(
            count, initializer=_follow_parent, initargs=(os.getpid(),), env=ONE_THREAD
        )
        pool.submit(int)  # the first job starts every worker
    finally:
        if is_main:
            signal.signal(signal.SIGINT, handler)
    return pool


def _follow_parent(parent: int) -> None:
    """End with the parent, even if it is killed outright."""

    # loky takes the memory of a PyTorch that is loaded late for a leak, and replaces the worker.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize

    def watch() -> None:
        # On Windows, `os.getppid` still names a parent that has died.
        with suppress(psutil.Error):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
