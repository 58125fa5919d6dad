import contextvars
import threading

import jax
import pytest

from sim_npu.kernels.core import threads
from sim_npu.kernels.core.threads import in_threads, is_eager


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(threads, "cores", lambda: 3)


def test_tasks_run_side_by_side_with_the_callers_settings():
    meeting, setting, device = threading.Barrier(3), contextvars.ContextVar(""), jax.devices()[-1]

    def task(item):
        meeting.wait(30)
        return item, setting.get(), jax.config.jax_default_device

    setting.set("mine")
    with jax.default_device(device):
        assert in_threads(task, range(6)) == [(item, "mine", device) for item in range(6)]


def test_tasks_may_start_more_tasks_than_there_are_threads():
    def count(depth):
        return sum(in_threads(count, [depth - 1] * 3)) if depth else 1

    assert count(5) == 3**5


def test_a_failure_is_raised_once_every_running_task_has_ended():
    meeting, failed, ended = threading.Barrier(3), threading.Event(), []

    def task(item):
        meeting.wait(30)
        if item == 1:
            failed.set()
            raise KeyError(item)
        failed.wait(30)
        ended.append(item)

    with pytest.raises(KeyError):
        in_threads(task, range(3))
    assert sorted(ended) == [0, 2]


def test_only_concrete_calls_are_eager():
    seen = [is_eager()]
    jax.jit(lambda: seen.append(is_eager()))()
    jax.grad(lambda x: seen.append(is_eager()) or x)(1.0)
    assert seen == [True, False, False]


def test_idle_helpers_are_not_company(monkeypatch):
    before = set(threading.enumerate())
    threads._helpers.cache_clear()
    in_threads(abs, range(3))
    helpers = set(threading.enumerate()) - before
    assert helpers
    for others, alone in (([], True), ([threading.Thread()], False)):
        everyone = [threading.current_thread(), *helpers, *others]
        monkeypatch.setattr(threading, "enumerate", everyone.copy)
        assert threads.is_alone() is alone


def test_a_thread_that_outlives_the_main_one_works_alone(monkeypatch):
    (closed := threads.ThreadPoolExecutor()).shutdown()
    monkeypatch.setattr(threads, "_helpers", lambda: closed)
    assert threads.in_threads(abs, [-1, -2, -3]) == [1, 2, 3]
