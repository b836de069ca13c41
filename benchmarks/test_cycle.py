"""One add for all envs, then one sample, on a full buffer: beside the peers, and by capacity."""

import pytest

from .contenders import CONTENDERS, check_windows
from .features import FEATURES
from .workloads import WORKLOADS

CASES = [(workload, name) for workload in WORKLOADS for name in CONTENDERS]
CASES += [(key, name) for key, (_, module) in FEATURES.items() for name in module.CONTENDERS]


@pytest.mark.parametrize(("workload", "name"), CASES)
def test_cycle(workload, name, enter, benchmark, measure):
    contender = enter(name, workload)
    check = FEATURES[workload][1].check if workload in FEATURES else check_windows
    check(contender, contender.cycle())
    benchmark.group = "cycle"
    benchmark.extra_info.update(row=workload, column=name)
    measure(contender.cycle, contender.wait)


@pytest.mark.parametrize("capacity", [10_000, 1_000_000, 10_000_000])
@pytest.mark.parametrize("workload", ["dreamer-state", "tdmpc", "sac"])
def test_capacity(workload, capacity, enter, benchmark, measure):
    contender = enter("gpu_replay", workload, capacity)
    check_windows(contender, contender.cycle())
    benchmark.group = "capacity"
    benchmark.extra_info.update(row=workload, column=f"{capacity:,} rows")
    measure(contender.cycle, contender.wait)
