"""The settings of the BMM paper (Li et al., arXiv 2605.12843), which are `bmm`'s defaults."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PaperProtocol:
    calibration_rows: int
    blocks: int
    ridge_range: tuple[float, float]
    trials: int


def paper_protocol(generates: bool) -> PaperProtocol:
    """Return the paper's Llama settings for a language model, and else its ViT settings."""
    if generates:
        return PaperProtocol(calibration_rows=1000, blocks=1, ridge_range=(1e-3, 100.0), trials=100)
    return PaperProtocol(calibration_rows=128, blocks=3, ridge_range=(1e-4, 1.0), trials=200)
