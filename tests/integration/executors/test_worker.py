import multiprocessing
import os
import threading
from pathlib import Path

import pytest

from rslossbench.executors.worker import Worker, WorkerCrashError


@pytest.fixture
def worker():
    worker = Worker()
    yield worker
    worker.kill()


def test_worker_delivers_messages_before_crash_and_restarts(worker):
    def send_and_exit(send):
        send(os.getpid())
        os._exit(3)

    messages = []
    with pytest.raises(WorkerCrashError, match="status 3"):
        worker.call(send_and_exit, messages.append)
    [crashed_pid] = messages
    assert worker.call(os.getpid) not in (crashed_pid, os.getpid())


def test_worker_reports_unpicklable_exception_with_traceback(worker):
    def raise_unpicklable_error():
        raise ValueError("a bug", threading.Lock())

    with pytest.raises(RuntimeError, match=r"(?s)ValueError.*a bug.*in raise_unpicklable_error"):
        worker.call(raise_unpicklable_error)


def test_worker_imports_no_module_from_working_directory(worker):
    Path("pickle.py").write_text("raise SystemExit(1)")
    assert worker.call(lambda: os.getenv("PYTHONSAFEPATH")) is None


def test_worker_can_spawn_processes(worker):
    def spawn_process():
        process = multiprocessing.get_context("spawn").Process(target=os.getpid)
        process.start()
        process.join()
        return process.exitcode

    assert worker.call(spawn_process) == 0
