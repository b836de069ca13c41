"""Every drop-in pickles, and what an earlier release stored still opens.

`python -m tests.dropin.test_pickles` writes the fixture of a new format. Never rewrite an old one.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDictBase

pytest.importorskip("stable_baselines3")

from gpu_replay import Quantize, ReplayBuffer
from gpu_replay.persistent import FORMAT

from ..helpers import numbered
from . import test_diffuser as diffuser
from . import test_dreamerv3_torch as dreamerv3_torch
from . import test_episodic_control as episodic_control
from . import test_planet as planet
from . import test_r2dreamer as r2dreamer
from . import test_rdpg as rdpg
from . import test_sb3 as sb3
from . import test_simple_dreamer as simple_dreamer
from . import test_storm as storm
from . import test_tdmpc2 as tdmpc2
from . import test_torchwm as torchwm

STORED = Path(__file__).parent / "stored"


def core(device):
    buffer = ReplayBuffer(8, device=device, codecs={"x": Quantize(0, 15, 4)})
    buffer.extend(numbered([5, 6]) | {"x": np.arange(11.0)})
    return buffer


def dreamer_rows(dataset):
    next(dataset)
    return dataset.core.read([0], 5, cross_episodes=True)["row"]


CASES = {
    "core": (core, lambda b: [b.sample(4, 3), b.sample_transitions(4, n_step=2)]),
    "planet": (lambda d: planet.numbered(d, 8, 11), lambda b: [b.sample(4, 3), b.episodes]),
    "episodic_control": (episodic_control.numbered, lambda b: [b.sample_rewards(4), list(b)]),
    "simple_dreamer": (simple_dreamer.numbered, lambda b: b.sample_batch(4)),
    "torchwm": (torchwm.numbered, lambda b: [b.sample(4, 3), b.episodes[0].x]),
    "rdpg": (rdpg.numbered, lambda b: [b.sample_padded(2), b.sample_batch(2)[0].get_history()]),
    "diffuser": (diffuser.numbered, lambda b: [dict(b.items()), b.path_lengths]),
    "r2dreamer": (lambda d: r2dreamer.numbered(d, batch_size=4), lambda b: [b.sample(), b.count()]),
    "tdmpc2": (lambda d: tdmpc2.numbered(d, 4), lambda b: [b.sample(), b.num_eps]),
    "storm": (storm.numbered, lambda b: [b.sample(4, 0, 3), len(b)]),
    "sb3": (sb3.numbered, lambda b: [b.sample(4), b.size()]),
    "dreamerv3_torch": (
        lambda d: dreamerv3_torch.dataset_of(dreamerv3_torch.cache_of(3, 2), d),
        dreamer_rows,
    ),
}


def plain(value):
    if isinstance(value, (dict, TensorDictBase)):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(inner) for inner in value]
    return value.tolist() if hasattr(value, "tolist") else value


@pytest.mark.parametrize("name", CASES)
def test_a_copy_goes_on_as_its_original_does(device, name):
    make, use = CASES[name]
    original = make(device)
    use(original)
    assert plain(use(pickle.loads(pickle.dumps(original)))) == plain(use(original))


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize("name", CASES)
def test_what_each_format_stored_gives_the_batches_that_it_gave(name, version):
    pickled, wanted = pickle.loads((STORED / f"format{version}.pkl").read_bytes())[name]
    assert plain(CASES[name][1](pickle.loads(pickled))) == wanted


def test_padding_stays_out_of_diffusers_pickle():
    assert len(pickle.dumps(diffuser.numbered(room=2000))) < 2000 * 4 + 2000


if __name__ == "__main__":
    torch.manual_seed(0)
    made = {name: make("cpu") for name, (make, _) in CASES.items()}
    stored = {name: (pickle.dumps(b, 4), plain(CASES[name][1](b))) for name, b in made.items()}
    with open(STORED / f"format{FORMAT}.pkl", "xb") as file:
        pickle.dump(stored, file, 4)
