"""The scheduler with which the local executor overlaps runs."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from rslossbench._utils import scheduling


def run_tasks(scheduler, function, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(lambda value: scheduler.run_task(lambda: function(value), lambda: None), arguments))


def test_scheduler_exceeds_memory_budget_only_for_single_task():
    reservations, snapshots = [], []

    def hold_memory(byte_count):
        scheduling.reserve_memory(byte_count)
        reservations.append(byte_count)
        snapshots.append(list(reservations))
        with scheduling.release_host_lock():
            time.sleep(0.05)
        reservations.remove(byte_count)

    run_tasks(scheduling.Scheduler(memory_budget=10), hold_memory, [4, 4, 25, 4, 4, 6])
    assert len(snapshots) == 6
    assert all(sum(sizes) <= 10 or sizes == [25] for sizes in snapshots)
    assert max(map(len, snapshots)) == 2


def test_overlapped_task_durations_sum_to_wall_time():
    barrier = threading.Barrier(4)

    def measure_duration(_):
        start_time = scheduling.read_clock()
        with scheduling.release_host_lock():
            barrier.wait()
            time.sleep(0.2)
        return scheduling.read_clock() - start_time

    start_time = time.perf_counter()
    durations = run_tasks(scheduling.Scheduler(memory_budget=1), measure_duration, range(4))
    assert 0.19 < sum(durations) <= time.perf_counter() - start_time
