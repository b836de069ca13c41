"""Steps carry their number in every field, so that an off-by-one in any of them fails."""

import pytest
import torch


@pytest.fixture
def device(target):
    """Drop-ins that are made during the test run on the target."""
    with target.everywhere():
        yield torch.device(target.device)
