"""Use several cores without ever waiting busily for one.

torch's and NumPy's own threads spin at the end of each small operation. On a shared machine that
makes a fit many times slower. So each operation runs on one thread here, and whole pieces of work
run side by side. How work is divided never depends on the cores, and so neither does a result.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from operator import call
from typing import Any, cast

import joblib
import torch
from threadpoolctl import ThreadpoolController

MOST_CORES = 8  # more would wait for Python's lock, and each holds a piece of work in memory


class _Process:
    """What all calls under way share. The libraries' settings belong to the whole process."""

    lock = threading.Lock()
    callers = 0
    torch_threads = 1  # as the first of the callers found them
    cores = 1
    working = 0  # threads that are not waiting for another
    restore = ExitStack()


class _Thread(threading.local):
    is_sharing = False


_thread = _Thread()


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Use no more cores than torch may, or than a container's quota. Settings are put back."""
    if _thread.is_sharing:
        yield
        return
    with _Process.lock:
        own = torch.get_num_threads()
        if not _Process.callers:
            _Process.torch_threads, _Process.cores = own, min(own, _allowed_cores(), MOST_CORES)
            _Process.restore.enter_context(_blas().limit(limits=1))
        # A thread that is new to torch takes the count that was set last, which may be lipreg's.
        own = own if own > 1 else _Process.torch_threads
        _Process.callers += 1
        _Process.working += 1
    try:
        _work_alone()
        yield
    finally:
        _thread.is_sharing = False
        with _Process.lock:
            torch.set_num_threads(own)
            _Process.callers -= 1
            _Process.working -= 1
            if not _Process.callers:
                _Process.restore.close()


@contextmanager
def torch_threads() -> Iterator[None]:
    """Give torch the cores back, for operations so large that waiting for threads costs little."""
    with sharing_cores():
        torch.set_num_threads(_Process.cores)
        try:
            yield
        finally:
            torch.set_num_threads(1)


@sharing_cores()
def in_parallel[T](function: Callable[..., T], *iterables: Iterable[Any]) -> list[T]:
    """`list(map(...))`, on as many cores as are free. A call should take a millisecond or more.

    If calls fail, the error is that of the first, as it would be on one core.
    """
    todo = deque(enumerate(zip(*iterables, strict=True)))
    results: list[Any] = [None] * len(todo)
    errors: dict[int, BaseException] = {}
    helpers: list[threading.Thread] = []
    modes = _callers_modes()

    def work() -> None:
        while True:
            with _Process.lock:
                if errors or not todo:
                    return
                number, arguments = todo.popleft()
                is_core_free = bool(todo) and _Process.working < _Process.cores
                _Process.working += is_core_free
            if is_core_free:
                (helper := threading.Thread(target=help_out)).start()
                helpers.append(helper)
            try:
                results[number] = function(*arguments)
            except BaseException as error:
                errors[number] = error

    def help_out() -> None:
        try:
            _work_alone()
            with modes():
                work()
        finally:
            _count_working(-1)

    work()
    _count_working(-1)
    for helper in helpers:
        while helper.is_alive():
            try:
                helper.join()
            except BaseException as interruption:  # it must not clean up under a helper's hands
                errors[-1] = interruption
    _count_working(1)
    if errors:
        raise errors[min(errors)]
    return results


def both[A, B](first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
    """Two calls that do not depend on each other."""
    return cast(tuple[A, B], tuple(in_parallel(call, [first, second])))


def _work_alone() -> None:
    torch.get_num_threads()  # or torch would set a new thread up later, and undo the next line
    torch.set_num_threads(1)
    _thread.is_sharing = True


def _count_working(change: int) -> None:
    with _Process.lock:
        _Process.working += change


def _callers_modes() -> Callable[[], ExitStack]:
    """torch keeps these for each thread, so a helper must take them on."""
    modes: list[Callable[[], Any]] = [
        partial(torch.inference_mode, torch.is_inference_mode_enabled()),
        partial(torch.set_grad_enabled, torch.is_grad_enabled()),
    ]
    if torch.cuda.is_initialized():
        modes.append(partial(torch.cuda.stream, torch.cuda.current_stream()))

    def entered() -> ExitStack:
        stack = ExitStack()
        for mode in modes:
            stack.enter_context(mode())
        return stack

    return entered


@cache
def _allowed_cores() -> int:
    return int(joblib.cpu_count())


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
