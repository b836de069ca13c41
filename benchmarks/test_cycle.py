"""One add for all envs, then one sample, on a full buffer: beside the peers, and by capacity."""

import numpy as np
import pytest
import torch

from .contenders import CONTENDERS
from .workloads import WORKLOADS


def check(contender, batch):
    """The batch is of the kind that the workload asks for."""
    workload = contender.workload
    obs, action = (
        np.asarray(x.cpu() if torch.is_tensor(x) else x) for x in contender.windows(batch)
    )
    assert obs.shape == (workload.batch, workload.length or 2, *workload.obs)
    assert obs.dtype == np.float32
    if workload.codec:
        assert [obs.min(), obs.max()] == pytest.approx([-0.5, 0.5], abs=1e-3)
    row, env = action[..., 0], action[..., 1]
    assert (env == env[:, :1]).all()
    # TorchRL repeats a row where a window would cross the write position.
    assert (np.diff(row) == 1).all(1).mean() > 0.8
    if workload.length and contender.keeps_to_episodes and not workload.cross_episodes:
        assert not workload.is_last(env, row)[:, :-1].any()


@pytest.mark.parametrize("name", CONTENDERS)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_cycle(workload, name, enter, benchmark, measure):
    contender = enter(name, workload)
    check(contender, contender.cycle())
    benchmark.group = "cycle"
    benchmark.extra_info.update(row=workload, column=name)
    measure(contender.cycle, contender.wait)


@pytest.mark.parametrize("capacity", [10_000, 1_000_000, 10_000_000])
@pytest.mark.parametrize("workload", ["dreamer-state", "tdmpc", "sac"])
def test_capacity(workload, capacity, enter, benchmark, measure):
    contender = enter("gpu_replay", workload, capacity)
    check(contender, contender.cycle())
    benchmark.group = "capacity"
    benchmark.extra_info.update(row=workload, column=f"{capacity:,} rows")
    measure(contender.cycle, contender.wait)
