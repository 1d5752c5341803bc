"""Square roots of large symmetric matrices, in blocks that Ctrl-C can interrupt.

An eigendecomposition is one LAPACK call, which takes over ten seconds at 4,096 columns. Any factor F with
F F' = C gives the same distances, so wide tables use a Cholesky factorization with diagonal pivoting.
"""

import numpy as np
from scipy.linalg import solve_triangular

from fastneighbors.core.arrays import Array, make_chunks

_BLOCK_SIZE = 256
_POWER_ITERATIONS = 20


def estimate_spectral_norm(matrix: Array) -> float:
    """Return a lower bound on the largest absolute eigenvalue, by power iteration."""
    vector = np.random.default_rng(0).standard_normal(len(matrix))
    for _ in range(_POWER_ITERATIONS):
        vector = matrix @ (vector / (np.linalg.norm(vector) or 1))
    return float(np.linalg.norm(vector))


def compute_pivoted_cholesky(matrix: Array, tolerance: float) -> tuple[Array, Array]:
    """Return `factor`, [n, rank], with `factor @ factor.T` close to `matrix`, and the pivot rows.

    `factor[pivots]` is lower triangular. The factorization stops when no pivot exceeds `tolerance`.
    """
    transposed_factor = np.zeros(matrix.shape)
    pivots: list[int] = []
    remaining = np.arange(len(matrix))
    schur_complement = matrix
    while len(remaining):
        panel, panel_pivots = _factorize_panel(schur_complement, tolerance)
        transposed_factor[len(pivots) : len(pivots) + len(panel), remaining] = panel
        pivots += remaining[panel_pivots].tolist()
        if len(panel) < _BLOCK_SIZE:
            break
        kept = np.delete(np.arange(len(remaining)), panel_pivots)
        remaining = remaining[kept]
        panel = panel[:, kept]
        schur_complement = schur_complement.take(kept, axis=0)
        schur_complement = schur_complement.take(kept, axis=1)
        schur_complement -= panel.T @ panel
    return transposed_factor[: len(pivots)].T, np.array(pivots, np.intp)


def _factorize_panel(matrix: Array, tolerance: float) -> tuple[Array, list[int]]:
    """Return up to `_BLOCK_SIZE` columns of the factor, as rows, and their pivots."""
    panel = np.zeros((_BLOCK_SIZE, len(matrix)))
    diagonal = matrix.diagonal().copy()
    pivots: list[int] = []
    for index in range(_BLOCK_SIZE):
        pivot = int(diagonal.argmax())
        # A negative entry measures the rounding error in `matrix`, and a smaller pivot would amplify it.
        if diagonal[pivot] <= max(tolerance, -diagonal.min()):
            break
        panel[index] = (matrix[pivot] - panel[:index, pivot] @ panel[:index]) / np.sqrt(diagonal[pivot])
        panel[index, pivots] = 0
        diagonal -= panel[index] ** 2
        diagonal[pivot] = 0
        pivots.append(pivot)
    return panel[: len(pivots)], pivots


def compute_inverse_factor(matrix: Array, tolerance: float) -> Array:
    """Return W, [n, rank], such that W W' is the pseudoinverse of the positive semi-definite `matrix`.

    Directions with a variance of at most `tolerance` count as its null space.
    """
    factor, pivots = compute_pivoted_cholesky(matrix, tolerance)
    inverse = _invert_lower_triangle(factor[pivots])
    # A row of `inverse` is a direction scaled to unit variance. Its pivot can be n times that variance.
    is_significant = np.einsum("ij,ij->i", inverse, inverse) * tolerance < 1
    rank = int(np.logical_and.accumulate(is_significant).sum())
    inverse = inverse[:rank, :rank]
    result = np.zeros((len(matrix), rank))
    result[pivots[:rank]] = inverse.T
    if rank in (0, len(matrix)):
        return result
    # `result` whitens the range of `matrix`, and must also ignore its null space. Each other row of `factor`
    # is a combination of the pivot rows, which gives a basis of either space. The smaller is cheaper.
    others = np.delete(np.arange(len(matrix)), pivots[:rank])
    coefficients = _multiply_blocks(factor[others, :rank], inverse)
    basis = np.zeros((len(matrix), min(rank, len(others))))
    if rank <= len(others):
        basis[pivots[:rank]] = np.eye(rank)
        basis[others] = coefficients
        return _project_columns(result, basis)
    basis[pivots[:rank]] = -coefficients.T
    basis[others] = np.eye(len(others))
    return result - _project_columns(result, basis)


def _project_columns(matrix: Array, basis: Array) -> Array:
    """Project the columns of `matrix` orthogonally onto those of `basis`, which is well conditioned."""
    factor, pivots = compute_pivoted_cholesky(_multiply_blocks(basis.T, basis), 0)
    orthonormal = _multiply_blocks(basis[:, pivots], _invert_lower_triangle(factor[pivots]).T)
    return _multiply_blocks(orthonormal, _multiply_blocks(orthonormal.T, matrix))


def _invert_lower_triangle(triangle: Array) -> Array:
    inverse = np.zeros(triangle.shape)
    for block in make_chunks(len(triangle), _BLOCK_SIZE):
        rows = slice(block.start, None)
        identity = np.eye(len(triangle) - block.start, block.stop - block.start)
        inverse[rows, block] = solve_triangular(
            triangle[rows, rows], identity, lower=True, check_finite=False
        )
    return inverse


def _multiply_blocks(left: Array, right: Array) -> Array:
    product = np.empty((len(left), right.shape[1]))
    for block in make_chunks(len(left), _BLOCK_SIZE):
        product[block] = left[block] @ right
    return product
