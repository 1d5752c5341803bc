"""Powers for the Minkowski distance: a vectorized approximation for pruning, and an accurate scalar one.

The approximation evaluates x ** p as 2 ** (p * log2(x)). It splits the logarithm and the exponential into an
integer part, which is the float64 exponent field, and a fraction, which a short polynomial handles.
"""

import math

import numpy as np

from fastneighbors.core import simd
from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import inline
from fastneighbors.core.simd import Vector

# Polynomials for log2(1 + x) on [0, 1] and for 2 ** x on [-1/2, 1/2], with the highest degree first.
_CHEBYSHEV_POINTS = (1 + np.cos(np.linspace(0, np.pi, 64))) / 2
_LOG2_COEFFICIENTS = tuple(np.polyfit(_CHEBYSHEV_POINTS, np.log2(1 + _CHEBYSHEV_POINTS), 4).tolist())
_EXP2_COEFFICIENTS = tuple(np.polyfit(_CHEBYSHEV_POINTS - 0.5, np.exp2(_CHEBYSHEV_POINTS - 0.5), 3).tolist())
_MAX_POLYNOMIAL_ERROR = 5e-4  # Of either polynomial, in base-2 logarithms.

_MANTISSA_BITS = 52
_MANTISSA_MASK = (1 << _MANTISSA_BITS) - 1
_EXPONENT_BIAS = 1023
_MAX_EXPONENT = 960.0  # Approximate powers stay within 2 ** +-960, so their sums are finite and normal.
_ROUNDING_OFFSET = 1.5 * 2.0**52  # Adding it rounds a number to an integer, which the low bits then hold.
_ROUNDING_OFFSET_BITS = int(np.float64(_ROUNDING_OFFSET).view(np.int64))
_ONE_BITS = int(np.float64(1).view(np.int64))
_MAX_EXACT_P = 512  # Up to this p, a value in [1, 2) to the power p does not overflow.
_MAX_INTEGER_P = 16  # Up to this p, integer powers use repeated multiplication.


@inline
def approximate_power(magnitudes: Vector, p: float) -> Vector:
    """Return about `magnitudes ** p`, or less outside the exponent range. Zero and infinity are preserved."""
    bits = simd.reinterpret(magnitudes, np.int64)
    exponent_bits = (bits >> _MANTISSA_BITS) + (_ROUNDING_OFFSET_BITS - _EXPONENT_BIAS)
    exponent = simd.reinterpret(exponent_bits, np.float64) - _ROUNDING_OFFSET
    fraction = simd.reinterpret(bits & _MANTISSA_MASK | _ONE_BITS, np.float64) - 1.0
    log_power = simd.minimum(
        (exponent + _evaluate_polynomial(_LOG2_COEFFICIENTS, fraction)) * p, _MAX_EXPONENT
    )
    rounded = log_power + _ROUNDING_OFFSET
    mantissa = _evaluate_polynomial(_EXP2_COEFFICIENTS, log_power - (rounded - _ROUNDING_OFFSET))
    power_bits = simd.reinterpret(mantissa, np.int64) + (
        simd.reinterpret(rounded, np.int64) << _MANTISSA_BITS
    )
    is_negligible = (log_power < -_MAX_EXPONENT) | (magnitudes < 1e-300)
    power = simd.where(is_negligible, 0.0, simd.reinterpret(power_bits, np.float64))
    return simd.maximum(power, magnitudes - 1e300)  # The second operand preserves infinity.


@inline
def bound_power_sum(distance: float, p: float) -> float:
    """Return an upper bound on a sum of approximate powers whose exact sum is at most `distance ** p`."""
    return (distance * (1 + _MAX_POLYNOMIAL_ERROR)) ** p * (1 + _MAX_POLYNOMIAL_ERROR)


@inline
def compute_minkowski_distance(columns: Array, point: int, query: Array, p: float) -> float:
    """Return the distance from `query`, float64[n_columns], to `columns[:, point]`.

    No intermediate value overflows, and the result is exact if the terms and their root are integers.
    """
    scale = 0.0
    for column in range(len(query)):
        scale = max(scale, abs(columns[column, point] - query[column]))
    if scale < 1e-300:
        return scale
    if p <= _MAX_EXACT_P:  # Round down to a power of two, by which division is exact.
        scale = np.int64(np.float64(scale).view(np.int64) & ~_MANTISSA_MASK).view(np.float64)
    total = 0.0
    for column in range(len(query)):
        total += _compute_power(abs(columns[column, point] - query[column]) / scale, p)
    root = total ** (1 / p)
    if p <= _MAX_EXACT_P and root < np.inf:  # One Newton step corrects the rounding of 1 / p.
        root += root * (total - _compute_power(root, p)) / (p * total)
    return root * scale


@inline
def _compute_power(base: float, p: float) -> float:
    return base ** int(p) if p <= _MAX_INTEGER_P and p == math.floor(p) else base**p


@inline
def _evaluate_polynomial(coefficients: tuple[float, ...], x: Vector) -> Vector:
    """Evaluate by Horner's rule. `coefficients` starts with the highest degree."""
    value = simd.multiply_add(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        value = simd.multiply_add(value, x, coefficient)
    return value
