"""Keeps an early pipeline stage from waiting for its verdict.

Such a stage has no output of its own to wait for, and goes straight on to its next step. But vLLM gives a worker a
thread for its replies only under async scheduling, and otherwise reads each in the worker's main loop.
"""

import functools
import queue
from threading import Thread

from vllm.v1.executor.multiproc_executor import WorkerProc

from engine_ext.extend.replacing import Stock, wrap


@functools.cache
def reply_from_a_thread() -> None:
    """Call it in the worker's own process, before its main loop begins."""
    wrap(WorkerProc, "worker_busy_loop", _loop_beside_a_thread)


def _loop_beside_a_thread(stock: Stock, process: WorkerProc) -> None:
    if not process.use_async_scheduling:
        process.use_async_scheduling = True  # This only sends the replies to the queue.
        process.async_output_queue = queue.Queue()
        Thread(target=process.async_output_busy_loop, daemon=True, name="SnugReplies").start()
    stock(process)
