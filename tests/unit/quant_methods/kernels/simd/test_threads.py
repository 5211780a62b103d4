import itertools

import pytest

from quant_methods.kernels.simd import threads


def claims_of(num_threads, num_tasks):
    counters = threads.new_counters(num_threads)
    return [threads.claimed(counters, thread, num_tasks) for thread in range(num_threads)]


@pytest.mark.parametrize(("num_threads", "num_tasks"), [(1, 5), (2, 0), (3, 10), (64, 7), (7, 100)])
def test_each_task_is_claimed_once(num_threads, num_tasks):
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*claims_of(num_threads, num_tasks)))
    assert sorted(task for task in in_turn if task is not None) == list(range(num_tasks))


def test_thread_takes_its_own_run_in_order_and_then_those_of_threads_that_lag():
    assert list(claims_of(8, 16)[5]) == [*range(10, 16), *range(10)]
