import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from lipreg import cores
from lipreg.cores import both, in_parallel, sharing_cores


@pytest.fixture
def three_cores(monkeypatch):
    monkeypatch.setattr(cores, "_allowed_cores", lambda: 3)
    before = torch.get_num_threads()
    torch.set_num_threads(5)
    with threadpool_limits(2, "blas"):
        yield
    torch.set_num_threads(before)


def settings():
    blas = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}
    return torch.get_num_threads(), min(blas)


def most_at_once():
    """Of nested calls."""
    running, counts = set(), []

    def leaf(_):
        running.add(threading.get_ident())
        time.sleep(0.01)
        counts.append(len(running))
        running.remove(threading.get_ident())

    in_parallel(lambda _: in_parallel(leaf, range(6)), range(3))
    return max(counts)


def test_the_quota_and_torchs_setting_both_limit_the_cores(three_cores):
    assert most_at_once() == 3
    torch.set_num_threads(1)
    assert most_at_once() == 1


def test_each_operation_has_one_thread_and_the_settings_come_back(three_cores):
    assert in_parallel(lambda _: settings(), range(4)) == [(1, 1)] * 4
    with pytest.raises(ZeroDivisionError), sharing_cores():
        both(lambda: 1, lambda: 1 / 0)
    assert settings() == (5, 2)
    with ThreadPoolExecutor(1) as new_thread:
        assert new_thread.submit(torch.get_num_threads).result() == 5


def test_calls_that_overlap_leave_the_settings_too(three_cores):
    inside = threading.Barrier(2)

    def call(delay):
        time.sleep(delay)
        with sharing_cores():
            inside.wait()
            time.sleep(delay)
        return torch.get_num_threads()

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(call, (0, 0.05))) == [5, 5]
    assert settings() == (5, 2)


def test_results_and_errors_keep_their_order(three_cores):
    def slow_first(number, fails):
        time.sleep(0.03 / (number + 1))
        if fails:
            raise ValueError(number)
        return number

    assert in_parallel(slow_first, range(5), [False] * 5) == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match="0"):
        in_parallel(slow_first, range(5), [True] * 5)


def test_helpers_take_on_the_callers_modes(three_cores):
    def fill(row):
        time.sleep(0.01)
        row.fill_(torch.is_grad_enabled() + 1)

    with torch.inference_mode():
        in_parallel(fill, values := torch.zeros(4, 2))
    assert (values == 1).all()
