"""Parallel compilation of Triton kernels. A network has about a hundred, and each takes half a second.

The workers are forked processes, as a `DataLoader`'s are, because Triton's front end holds the GIL. They pass
their results through Triton's disk cache, so a worker that fails only costs time.
"""

import gc
import multiprocessing
import os
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

IS_COMPILE_ONLY: ContextVar[bool] = ContextVar("is_compile_only", default=False)

_MAX_WORKERS = 16
_MAX_CACHE_HIT_SECONDS = 0.1
_TIMEOUT_SECONDS = 120

Compilation = Callable[[], Any]  # returns Triton's compiled kernel, and does not use the device


def _fill_disk_cache(compilations: Sequence[Compilation]) -> None:
    from triton.runtime import driver

    for compile_kernel in compilations:
        with suppress(Exception):  # the kernel's first launch raises the error again
            kernel = compile_kernel()
            driver.active.launcher_cls(kernel.src, kernel.metadata)  # Triton 3.6 runs a C compiler for this


def _run_in_workers(compilations: Sequence[Compilation]) -> None:
    worker_count = min(len(os.sched_getaffinity(0)), len(compilations), _MAX_WORKERS)
    if worker_count < 2 or multiprocessing.current_process().daemon:  # a daemon cannot have children
        return
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    context = multiprocessing.get_context("fork")
    workers = []
    was_gc_enabled = gc.isenabled()
    gc.disable()  # a worker must not free CUDA tensors
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # fork with threads
            for index in range(worker_count):
                worker = context.Process(target=_fill_disk_cache, args=[compilations[index::worker_count]])
                worker.start()
                workers.append(worker)
        for worker in workers:
            worker.join(max(0, deadline - time.monotonic()))
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
        if was_gc_enabled:
            gc.enable()


class _DeferredExecutor(Executor):
    """Collects compilations until `run_pending`."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Future, Compilation]] = deque()

    def submit(self, compile_kernel: Compilation, /) -> Future:  # type: ignore[override]
        future: Future = Future()
        self._pending.append((future, compile_kernel))
        return future

    def _run_next(self) -> None:
        future, compile_kernel = self._pending[0]
        try:
            future.set_result(compile_kernel())
        except Exception as error:
            future.set_exception(error)
        self._pending.popleft()

    def run_pending(self) -> None:
        """Starts workers only after a compilation has missed the disk cache."""
        has_run_workers = False
        while self._pending:
            start = time.monotonic()
            self._run_next()
            if not has_run_workers and time.monotonic() - start > _MAX_CACHE_HIT_SECONDS:
                has_run_workers = True
                _run_in_workers([compile_kernel for _, compile_kernel in self._pending])

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for future, _ in self._pending:
            if not future.done():
                future.set_exception(RuntimeError("the compilation was interrupted"))


@contextmanager
def compile_in_parallel() -> Iterator[None]:
    """Within the context, a `Launcher` records a new kernel variant instead of running it.

    The results computed within the context are therefore undefined. Exiting compiles the recorded variants.
    One that fails to compile raises its error at its first launch.
    """
    from triton import AsyncCompileMode

    executor = _DeferredExecutor()
    with AsyncCompileMode(executor, ignore_errors=True), executor:
        token = IS_COMPILE_ONLY.set(True)
        try:
            yield
        finally:
            IS_COMPILE_ONLY.reset(token)
        executor.run_pending()
