"""The workloads of one feature each, with the peers that have that feature."""

from . import atari, hindsight, host, per

FEATURES = {
    workload.name: (workload, module)
    for module in (per, atari, hindsight, host)
    for workload in module.VARIANTS
}
"""Each module has its `CONTENDERS`, and a `check` of a contender's batch."""
