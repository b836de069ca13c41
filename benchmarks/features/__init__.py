"""The workloads of one feature each, with the peers that have that feature."""

from . import atari, hindsight, host, per

FEATURES = {"per": per, "atari": atari, "hindsight": hindsight, "dreamer-host": host}
"""Each module has a `WORKLOAD`, its `CONTENDERS`, and a `check` of a contender's batch."""
