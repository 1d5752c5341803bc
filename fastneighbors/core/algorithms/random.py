"""Seeds, and counter-based random numbers for kernels.

The generator is SplitMix64 (Steele, Lea and Flood, "Fast splittable pseudorandom number generators", 2014). A
value depends only on the seed and a counter, so it does not depend on the order in which threads run.
"""

import numpy as np
from sklearn.utils import check_random_state

from fastneighbors.core.jit.decorators import as_int, inline

type RandomState = int | np.random.RandomState | np.random.Generator | None

GOLDEN_RATIO_64 = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio, the increment of SplitMix64.


def draw_seeds(random_state: RandomState, count: int) -> list[int]:
    """Return `count` 32-bit seeds. A larger `count` does not change the first seeds."""
    generator = (
        random_state if isinstance(random_state, np.random.Generator) else check_random_state(random_state)
    )
    return np.frombuffer(generator.bytes(4 * count), "<u4").tolist()


def resolve_seed(random_state: RandomState) -> int:
    """Return `random_state` if it is a 32-bit integer, and otherwise a seed that is drawn from it."""
    if isinstance(random_state, int | np.integer) and 0 <= random_state < 2**32:
        return int(random_state)
    return draw_seeds(random_state, 1)[0]


def resolve_fixed_seed(random_state: RandomState) -> int:
    """Return `resolve_seed(random_state)`, but 0 for None, so that searches are reproducible by default."""
    return 0 if random_state is None else resolve_seed(random_state)


@inline
def mix_bits(bits: np.uint64) -> np.uint64:
    """Return the SplitMix64 finalizer of `bits`, in which every input bit affects every output bit."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline
def draw_uniform(seed: np.uint64, counter: int) -> float:
    """Return element `counter` of the random stream of `seed`, as a float in [0, 1)."""
    bits = mix_bits(seed + np.uint64(counter + 1) * np.uint64(GOLDEN_RATIO_64))
    # The top 53 bits fill the significand of a float64.
    return as_int(bits >> np.uint64(11)) * 2.0**-53


@inline
def draw_integer(seed: np.uint64, counter: int, upper_bound: int) -> int:
    """Return element `counter` of the random stream of `seed`, as an integer in [0, upper_bound)."""
    return int(draw_uniform(seed, counter) * upper_bound)
