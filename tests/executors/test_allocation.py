import random

import pytest

from rslossbench.executors.allocation import JobCost, allocate_cpu_workers, count_gpu_workers


def make_costs(*durations):
    """Return jobs of these single-thread durations, of which half is serial."""
    return {index: JobCost(seconds / 2, seconds / 2, 6, 0) for index, seconds in enumerate(durations)}


@pytest.mark.parametrize(
    ("durations", "core_count", "max_worker_count", "expected"),
    [
        pytest.param([100] * 4, 2, 9, (2, [0, 1, 2, 3]), id="equal jobs"),
        pytest.param([100] * 3, 2, 9, (2, [0, 1]), id="incomplete last round"),
        pytest.param([900, 100, 100, 100, 100], 2, 9, (2, [1, 2, 3, 4]), id="one long job"),
        pytest.param([900, 5, 5], 2, 9, (0, []), id="one dominant job"),
        pytest.param([2] * 4, 2, 9, (0, []), id="tiny jobs"),
        pytest.param([100], 8, 9, (0, []), id="single job"),
        pytest.param([100] * 4, 1, 9, (0, []), id="single core"),
        pytest.param([100] * 4, 16, 9, (4, [0, 1, 2, 3]), id="more cores than jobs"),
        pytest.param([100] * 4, 16, 2, (2, [0, 1, 2, 3]), id="memory for two workers"),
        pytest.param([100] * 4, 16, 1, (0, []), id="memory for one worker"),
    ],
)
def test_allocate_cpu_workers_returns_fastest_allocation(durations, core_count, max_worker_count, expected):
    assert allocate_cpu_workers(make_costs(*durations), core_count, max_worker_count) == expected


def test_allocate_cpu_workers_with_started_workers_ignores_startup():
    assert allocate_cpu_workers(make_costs(2, 2), 2, 9, started_worker_count=2) == (2, [0, 1])


def test_allocate_cpu_workers_for_random_grids_respects_limits():
    rng = random.Random(0)
    for _ in range(200):
        costs = make_costs(*(10 ** rng.uniform(0, 3) for _ in range(rng.randint(1, 20))))
        core_count, max_worker_count = rng.randint(1, 16), rng.randint(0, 8)
        worker_count, indices = allocate_cpu_workers(costs, core_count, max_worker_count)
        assert (worker_count, indices) == (0, []) or 2 <= worker_count <= min(
            core_count, max_worker_count, len(indices)
        )
        assert indices == sorted(costs.keys() & indices)


@pytest.mark.parametrize(
    ("job_count", "core_count", "max_worker_count", "started_worker_count", "expected"),
    [(24, 16, 9, 0, 4), (4, 16, 9, 0, 0), (4, 16, 9, 4, 4), (24, 4, 9, 0, 2), (24, 2, 9, 0, 0), (24, 16, 1, 0, 0)],
)
def test_count_gpu_workers_respects_limits(job_count, core_count, max_worker_count, started_worker_count, expected):
    assert count_gpu_workers(job_count, core_count, max_worker_count, started_worker_count) == expected
