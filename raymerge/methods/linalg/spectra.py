"""Singular values and vectors, as several methods need them."""

import torch

# Below this share of the largest singular value, a direction is rounding noise.
_NOISE = 1e-5
# A trained matrix has a few such directions by chance. A LoRA change has little else.
_FULL_RANK_SHARE = 0.9

Triplets = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def svd(matrix: torch.Tensor) -> Triplets:
    if len(matrix) < matrix.shape[1]:
        # LAPACK is several times faster on tall matrices.
        left, singular, right = svd(matrix.T)
        return right.T, singular, left.T
    if matrix.device.type != "cpu":
        return svd_from_gram(matrix)
    left, singular, right = torch.linalg.svd(matrix, full_matrices=False)
    return left, singular, right


def svd_from_gram(tall: torch.Tensor) -> Triplets:
    """Decompose by the Gram's eigenvectors, since CUDA's Jacobi SVD is slow on large matrices."""
    exact = tall.double()
    singular, right = _right_side(exact)
    # Dividing by the singular values would leave the weakest directions far from orthogonal.
    left, triangle = torch.linalg.qr(exact @ right)
    left = left * torch.where(triangle.diagonal() < 0, -1, 1)
    return left.to(tall.dtype), singular.to(tall.dtype), right.T.to(tall.dtype)


def _right_side(exact: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the singular values in descending order, and the right vectors as columns."""
    squares, vectors = torch.linalg.eigh(exact.T @ exact)
    return squares.flip(0).clamp(min=0).sqrt(), vectors.flip(1)


def rank_of(singular: torch.Tensor, largest: torch.Tensor | None = None) -> int:
    """Count the singular values above rounding noise. The other directions are arbitrary."""
    rank = int((singular > _NOISE * (singular[0] if largest is None else largest)).sum())
    return len(singular) if rank > _FULL_RANK_SHARE * len(singular) else rank


def leading(matrix: torch.Tensor, count: int, largest: torch.Tensor | None = None) -> Triplets:
    """Return at most `count` singular triplets, as copies so that the rest can be freed."""
    if count <= min(matrix.shape) // 2:
        return _few_leading(matrix, count, largest)
    left, singular, right = svd(matrix)
    rank = min(count, rank_of(singular, largest))
    return left[:, :rank].clone(), singular[:rank], right[:rank].clone()


def _few_leading(matrix: torch.Tensor, count: int, largest: torch.Tensor | None) -> Triplets:
    """Find a few triplets from the smaller Gram's eigenvectors, in half an SVD's time."""
    if len(matrix) < matrix.shape[1]:
        left, singular, right = _few_leading(matrix.T, count, largest)
        return right.T, singular, left.T
    exact = matrix.double()
    singular, right = _right_side(exact)
    rank = min(count, rank_of(singular, largest))
    singular, right = singular[:rank], right[:, :rank].contiguous()
    dtype = matrix.dtype
    return (exact @ right / singular).to(dtype), singular.to(dtype), right.T.to(dtype)


def polar(matrix: torch.Tensor) -> torch.Tensor:
    left, _, right = svd(matrix)
    return left @ right
