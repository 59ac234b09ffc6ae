"""Whether the rounding of a quantised checkpoint is as large as an expert's change."""

import math
from statistics import median

from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.expert_mean import whole_model
from raymerge.models.checkpoints.quantised import Dequantised
from raymerge.models.layout.layers import Layout

_MATRICES = 8


def rounding_notices(expert: Checkpoint, base: Checkpoint, layout: Layout) -> list[str]:
    """Return a notice if quantisation may explain half or more of an expert's task vector."""
    whole = whole_model(expert)
    if whole == base:
        return []
    names = (name for layer in layout.layers for name in layer.matrices)
    errors = {x: math.hypot(*(_rounding(each, x, layout) for each in (whole, base))) for x in names}
    rounded = [name for name, error in errors.items() if error]
    shares = []
    for name in rounded[:: math.ceil(len(rounded) / _MATRICES) or 1]:
        theirs, ours = (layout.read(each, name, base).float() for each in (expert, base))
        if distance := float((theirs - ours).norm() / ours.norm()):
            shares.append(min((errors[name] / distance) ** 2, 1))
    if not shares or median(shares) < 0.5:
        return []
    quantised = whole if any(_rounding(whole, name, layout) for name in rounded) else base
    return [
        f"{quantised} is quantised, and its rounding is about as large as the change of {expert}, "
        "or larger. It is merged as part of that change. Use a full-precision copy if there is one."
    ]


def _rounding(checkpoint: Checkpoint, name: str, layout: Layout) -> float:
    source = checkpoint.source_of(name, layout.names)
    tensors = [entry.tensor for entry in source.entries] if source else []
    return max((x.rounding for x in tensors if isinstance(x, Dequantised)), default=0)
