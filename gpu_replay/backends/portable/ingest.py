"""Converting and judging a write's values on a device that the host cannot read."""

import torch

from ...runtime import dtypes
from ...runtime.arrays import Array, against
from ...runtime.device import Device, Fault
from ...store.schema import Flag, not_binary
from ...writing.forms import Form, inner_ends


def ingest(device: Device, form: Form, values: list[Array]) -> tuple[list[Array], list[Array]]:
    """All values as stored bits on the device, and for each that may be bad, whether it is.

    An update's ids follow its values.
    """
    inputs = form.inputs
    judged = [isinstance(value, torch.Tensor) for value in values]
    values = list(device.upload(values, form.types))
    keep = values[-1] >= 0 if len(values) > len(inputs) else None
    if form.mask is not None:
        keep = values[form.mask] != 0
    problems = []
    for i, spec in enumerate(inputs):
        value, bad = values[i], None
        if isinstance(spec, Flag):
            if value.dtype != torch.bool:
                value = value.to(torch.float64 if value.dtype == torch.float64 else torch.float32)
                value, bad = value != 0, not_binary(value)
        elif spec.codec and judged[i]:
            value, bad = spec.codec.pack(value)
        else:
            value = dtypes.convert(value, spec.stored)
        values[i] = value
        if bad is not None:
            problems.append((bad if keep is None else bad & against(keep, bad)).any())
    if form.episode:
        problems += [values[i][inner].any() for i, inner in inner_ends(form) if judged[i]]
    return values, problems


def refuse(problems: list[Array], fault: Fault) -> Array:
    refused = torch.stack(problems).any()
    fault.report(refused)
    return refused
