"""Which of two related models was fine-tuned from the other, judged by their weights.

A change `d` is nearly uncorrelated with the weights that it starts from, so its inner product with
those that it ends at is `‖d‖²`. Weight decay adds a multiple of the weights' own size to both,
which a regression over a matrix's rows can take out.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Literal

import numpy as np
import torch
from scipy.stats import median_abs_deviation

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.adapter import Adapter
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.layout.discovery import find_layout
from raymerge.models.layout.layers import Layout

Lineage = Literal["ancestor", "fine-tune"]
_MATRICES = 48
# Published fine-tunes lie within 0.2 of their end of the scale, and siblings near its middle.
_TOLERANCE, _MAX_ERROR = 0.25, 0.12
_ENDS: dict[Lineage, int] = {"fine-tune": 0, "ancestor": 1}


def against_base(
    found: Checkpoint, base: Checkpoint, given: Lineage | None, generates: bool, notices: list[str]
) -> Checkpoint:
    """Move an adapter that was trained on an ancestor of the base onto the base.

    Left where it is, its difference from the base would also undo all that the base has learnt.
    """
    if not isinstance(found, Adapter) or found.base == base:
        if given and not isinstance(found, Adapter):
            raise RaymergeError(f"`trained_on` is for adapters, and {found} isn't one. Remove it.")
        return found
    lineage = given or lineage_of(found.base, base, find_layout(base, generates))
    if lineage is None:
        raise RaymergeError(
            f"{found} was trained on {found.base}, and the weights don't show whether that came "
            f"before or after the base. List it under `experts`, with `trained_on: ancestor` to "
            "merge only the adapter's change, or `trained_on: fine-tune` to merge its model's too."
        )
    if lineage == "fine-tune":
        return found
    if not given:
        notices.append(
            f"{found} was trained on {found.base}, which its weights show to be an ancestor of "
            "the base, so only the adapter's own change is merged."
        )
    return replace(found, base=base, ancestor=found.base)


def lineage_of(model: Checkpoint, base: Checkpoint, layout: Layout) -> Lineage | None:
    """Return whether `model` is a fine-tune or an ancestor of `base`, or None if it is unclear."""
    shares = list(islice(_shares(model, base, layout), _MATRICES))
    if not shares:
        # The two are alike wherever they can be compared, so either answer gives one model.
        return "fine-tune"
    (plain, plain_error), (fitted, fitted_error) = map(_median, zip(*shares, strict=True))
    # A small model has too few rows for the regression, which can then only contradict.
    share, error = (fitted, fitted_error) if fitted_error <= _MAX_ERROR else (plain, plain_error)
    for lineage, end in _ENDS.items():
        is_consistent = abs(fitted - end) <= _TOLERANCE + 2 * fitted_error
        if abs(share - end) <= _TOLERANCE and error <= _MAX_ERROR and is_consistent:
            return lineage
    return None


def _shares(model: Checkpoint, base: Checkpoint, layout: Layout) -> Iterator[tuple[float, float]]:
    """Yield `⟨d, base⟩ / ‖d‖²` for each matrix's change `d`: raw, and net of weight decay."""
    names = [name for layer in layout.layers[:-1] for name in layer.matrices]
    for name in random.Random(0).sample(names, len(names)):
        if model.shape_of(name, layout.names) != layout.shapes[name]:
            # The check refuses it, with a better message than could be given here.
            return
        ours, theirs = (each.tensor(name, layout.names).float() for each in (base, model))
        if (change := ours - theirs).any():
            pairs = (change, ours), (change, change), (middle := ours - change / 2, middle)
            inner, *sizes = ((a * b).sum(dim=1, dtype=torch.float64).numpy() for a, b in pairs)
            fit = np.linalg.lstsq(np.stack(sizes, axis=1), inner, rcond=None)[0]
            yield float(inner.sum() / sizes[0].sum()), float(fit[0])


def _median(values: tuple[float, ...]) -> tuple[float, float]:
    """Return the median and its standard error."""
    spread = median_abs_deviation(values, scale="normal") if len(values) > 3 else math.inf
    return float(np.median(values)), 1.253 * float(spread) / math.sqrt(len(values))
