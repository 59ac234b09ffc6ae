"""Expected calibration error (Naeini et al. 2015), in equal bins of the top probability."""

import torch

_BINS = 15


def calibration_error(probabilities: torch.Tensor, labels: torch.Tensor) -> float:
    confidence, predicted = probabilities.nan_to_num().max(dim=1)
    bins = (confidence * _BINS).ceil().long().clamp(1, _BINS) - 1
    gaps = confidence.new_zeros(_BINS).index_add_(0, bins, confidence - (predicted == labels) * 1)
    return float(gaps.abs().sum() / len(labels))
