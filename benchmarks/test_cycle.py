"""One add for all envs, then one sample, on a full buffer: beside the peers, and by capacity."""

from functools import lru_cache

import pytest

from gpu_replay.runtime.memory import host_room

from .contenders import CONTENDERS, check_windows
from .features import FEATURES, look_up
from .workloads import UNTUNED, WORKLOADS

CASES = [(workload, name) for workload in WORKLOADS for name in CONTENDERS]
CASES += [(key, name) for key, (_, module) in FEATURES.items() for name in module.CONTENDERS]
CASES += [(workload, name) for workload in UNTUNED for name in CONTENDERS]


def check(workload, contender):
    (FEATURES[workload][1].check if workload in FEATURES else check_windows)(
        contender, contender.cycle()
    )


@lru_cache(1)
def reference(key):
    make, workload = look_up("gpu_replay", key)
    return make(workload, "cpu")


@pytest.mark.parametrize(("workload", "name"), CASES)
def test_cycle(workload, name, device, enter, benchmark, measure, compare):
    contender = enter(name, workload)
    if name == "copy":
        assert contender.cycle().all()
    else:
        check(workload, contender)
    benchmark.group = "untuned" if workload in UNTUNED else "cycle"
    benchmark.extra_info.update(row=workload, column=name)
    if workload in WORKLOADS and "-" not in name and name != "copy":
        rows = contender.size * contender.workload.envs
        benchmark.extra_info["also"] = {"memory, bytes a row": contender.nbytes() / rows}
    if device == "cpu" and name != "gpu_replay":  # A GPU may have no room for two.
        compare(contender, reference(workload))
    else:
        measure(contender.cycle, contender.wait)


@pytest.mark.parametrize("capacity", [10_000, 1_000_000, 10_000_000, 100_000_000])
@pytest.mark.parametrize("workload", ["dreamer-state", "tdmpc", "sac", "per"])
def test_capacity(workload, capacity, device, enter, benchmark, measure):
    reference.cache_clear()  # The largest capacities need its room.
    small = enter("gpu_replay", workload, 10_000)
    room = small.buffer._device.free() if device == "cuda" else host_room()
    if small.nbytes() / 10_000 * capacity > 0.6 * room:
        pytest.skip("too large for this machine")
    contender = enter("gpu_replay", workload, capacity)
    check(workload, contender)
    benchmark.group = "capacity"
    benchmark.extra_info.update(row=workload, column=f"{capacity:,} rows")
    measure(contender.cycle, contender.wait)
