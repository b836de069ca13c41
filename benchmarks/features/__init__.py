"""The workloads of one feature each, with the peers that have that feature."""

from ..contenders import CONTENDERS
from ..workloads import UNTUNED, WORKLOADS
from . import atari, hindsight, host, per

FEATURES = {
    workload.name: (workload, module)
    for module in (per, atari, hindsight, host)
    for workload in module.VARIANTS
}
"""Each module has its `CONTENDERS`, and a `check` of a contender's batch."""


def look_up(name: str, key: str) -> tuple:
    """The class of the contender `name` for the workload `key`, and that workload."""
    if key in FEATURES:
        workload, feature = FEATURES[key]
        return feature.CONTENDERS[name], workload
    return CONTENDERS[name], (WORKLOADS | UNTUNED)[key]
