"""Estimates of the k-th distance from a scan of a few panels, which speed up a search with a large k.

A scan that starts without a distance bound keeps about k * (1 + ln(n_rows / k)) candidates for each query.
With a good estimate as its first bound, it keeps fewer than 2 * k.

The panels are shuffled, so the first fraction f of them holds about f * k of a query's neighbors, with a
standard deviation of about sqrt(f * k) if their rows are independent. The *pilot scan* finds a few standard
deviations more neighbors than that in those panels. Its last distance then usually exceeds the k-th distance.

The results do not depend on that. A scan finds the nearest rows among all those within its first bound. If it
finds k, every other row is farther, so they are the true neighbors. Otherwise, the query is searched again.
"""

import math
from typing import NamedTuple

from fastneighbors.backends.brute.quantization import PANEL_ROWS
from fastneighbors.backends.brute.scan import WORK_PER_CANDIDATE, WORK_PER_THRESHOLD_TEST

_MIN_K = 48
_MIN_PANELS = 4
_MAX_PANEL_FRACTION = 1 / 8
_MAX_EXPECTED_NEIGHBORS = 20  # More would cost more in the pilot scan than the better estimate saves.
_STANDARD_DEVIATIONS = 3  # About one query in 500 is searched again.
_MAX_COVERED_FRACTION = 1 / 2  # An estimate that covers more of the rows saves too little.


class PilotPlan(NamedTuple):
    """The size of a pilot scan."""

    n_panels: int  # It scans this many panels, from the first on.
    k: int  # The distance of its k-th neighbor is the estimate.


def plan_pilot_scan(n_panels: int, n_columns: int, k: int) -> PilotPlan | None:
    """Return the pilot scan for a search of `n_panels`, or None if it would not save time."""
    if k < _MIN_K:
        return None
    work_per_panel = PANEL_ROWS * (n_columns + WORK_PER_THRESHOLD_TEST)
    affordable_panels = k * WORK_PER_CANDIDATE / work_per_panel
    fraction = min(_MAX_EXPECTED_NEIGHBORS / k, _MAX_PANEL_FRACTION, affordable_panels / n_panels)
    n_pilot_panels = max(int(fraction * n_panels), _MIN_PANELS)
    n_expected = k * n_pilot_panels / n_panels
    pilot_k = math.ceil(n_expected + _STANDARD_DEVIATIONS * math.sqrt(n_expected)) + 1
    if n_pilot_panels > _MAX_PANEL_FRACTION * n_panels:
        return None
    if pilot_k > _MAX_COVERED_FRACTION * n_pilot_panels * PANEL_ROWS:
        return None
    return PilotPlan(n_panels=n_pilot_panels, k=pilot_k)
