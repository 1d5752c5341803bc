"""Minimal cost-complexity pruning, from Breiman et al., "Classification and Regression Trees" (1984).

Each split has a fixed cost. The pruned tree is the smallest one that maximizes total gain minus total cost.
"""

import heapq

import numpy as np

from fastneighbors.core.arrays import Array
from fastneighbors.core.jit.decorators import kernel
from trees.splitting.context import GAIN_TOLERANCE


def prune_splits(splits: Array, split_cost: float) -> None:
    """Remove each split whose best subtree gains at most `split_cost` for each of its splits.

    `splits` contains the grower's split records, and is modified in place.
    """
    _mark_pruned_splits(splits, split_cost * (1 + GAIN_TOLERANCE), np.zeros(len(splits)))


@kernel
def _mark_pruned_splits(splits: Array, split_cost: float, net_gains: Array) -> None:
    """Set `middle` to 0, which marks a split as not applied, in the pruned records.

    In `splits`, parents precede their children. `net_gains` is float64[n_splits] of scratch and must be zero.
    """
    for index in range(len(splits) - 1, -1, -1):
        split = splits[index]
        net_gains[index] += split.gain - split_cost
        if split.middle and net_gains[index] > 0 and split.parent >= 0:
            net_gains[split.parent] += net_gains[index]
    for index in range(len(splits)):
        split = splits[index]
        if net_gains[index] <= 0 or (split.parent >= 0 and not splits[split.parent].middle):
            split.middle = 0


def compute_pruning_path(children_left: Array, children_right: Array, gains: Array) -> tuple[Array, Array]:
    """Return each alpha at which a branch is pruned, in increasing order, and the gain of that branch.

    The arguments have an entry for each node, in preorder.
    """
    # For each subtree, a max-heap by alpha of its branches, as (-alpha, gain, number of splits).
    heaps: dict[int, list[tuple[float, float, int]]] = {}
    for node in np.flatnonzero(children_left >= 0)[::-1].tolist():
        child_heaps = [heaps.pop(int(children[node]), []) for children in (children_left, children_right)]
        smaller_heap, heap = sorted(child_heaps, key=len)
        for branch in smaller_heap:
            heapq.heappush(heap, branch)
        gain = float(gains[node])
        n_splits = 1
        # A branch whose alpha is at least that of this split is pruned together with it.
        while heap and -heap[0][0] >= gain / n_splits:
            _, branch_gain, n_branch_splits = heapq.heappop(heap)
            gain += branch_gain
            n_splits += n_branch_splits
        heapq.heappush(heap, (-gain / n_splits, gain, n_splits))
        heaps[node] = heap
    branches = np.array(sorted(heaps.get(0, []), reverse=True)).reshape(-1, 3)
    return -branches[:, 0], branches[:, 1]
