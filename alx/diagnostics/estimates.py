"""Where each element's value lies, by its history, by exact values, or by a held-out sample.

docs/verdict.md states the rule. `python -m benchmarks.verdicts` measures what its constants achieve.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from alx.diagnostics.rule import excess_over, values_of
from alx.multipliers.history import FIFTH, History
from alx.multipliers.state import DualState
from alx.uncertainty import interval

FEW = 20  # Readings that it takes to measure noise well enough to average it.
STALE = 5  # Non-finite readings in a row after which the earlier ones say nothing about the present.
ALPHA = 0.023  # For each end: two standard errors. It leaves half of 5% for noise that is not Gaussian.
WANDER = 0.7  # The mean's error, as a share of the level's. Independent noise gives 0.43; slow noise needs more.
ROUGHNESS = 5  # The error of one reading, in roughnesses. Ten times Gaussian noise's, to cover faded rare events.


class Estimate(NamedTuple):
    """NumPy arrays in the state's shape. Where nothing is known, the value is NaN and the interval endless."""

    value: Any
    error: Any
    low: Any
    high: Any

    def only(self, known: Any) -> "Estimate":
        return either(known, self, Estimate(np.nan, np.nan, -np.inf, np.inf))


def either(condition: Any, one: Estimate, other: Estimate) -> Estimate:
    return Estimate(*(np.where(condition, *pair) for pair in zip(one, other, strict=True)))


def exactly(value: Any) -> Estimate:
    return Estimate(value, np.zeros_like(value), value, value)


def outside(state: DualState, low: Any, high: Any = None) -> Any:
    """`rule.excess_of` in NumPy, where a NaN for "not known" cannot trip jax_debug_nans."""
    return excess_over(state.kind, np.asarray(state.bound, float), low, low if high is None else high)


def readings_of(state: DualState) -> tuple[History, Any]:
    """The history in NumPy's float64, and how many readings each element has had."""
    count = np.asarray(state.window.observations)
    history = jax.tree.map(lambda field: np.asarray(field, float), state.history)
    return history, count.min(-1) if state.kind == "between" else count


def of_history(history: History, count: Any, chances: int = 1) -> Estimate:
    """The interval for the recent mean, cut by that for the last two readings, which wins if they disagree.

    Both widen with the number of `chances` that there are to be wrong.
    """
    z = -special.ndtri(ALPHA / chances)
    effective = np.maximum(count, 1) * (2 * FIFTH - 1) / FIFTH**2  # Readings in a plain mean that is as precise.
    # A sample that is short of rare events has too small a spread as well, so allow for some more of them.
    unseen = 2 * z**2 * history.jump / effective
    below, above = np.maximum(-unseen, 0), np.maximum(unseen, 0)

    # The less that averaging shrinks the noise, the fewer independent readings the wander itself rests on.
    shrinkage = np.maximum(1 - history.wander / np.maximum(history.spread, np.finfo(float).tiny), ALPHA)
    error = np.maximum(history.spread / np.sqrt(effective), WANDER * history.wander / shrinkage)
    average = Estimate(history.mean, error, history.mean - z * error - below, history.mean + z * error + above)
    average = average.only(count >= FEW)

    # Whatever independent noise is like, two readings in a row are k spreads out once in k⁴ at most.
    by_spread = 2 * chances**0.25 * history.spread * (FEW / np.clip(count, 1, FEW))
    by_roughness = ROUGHNESS * z**2 * history.roughness
    previous = history.latest - history.change
    present = Estimate(
        history.latest,
        np.minimum(history.spread, history.roughness),
        np.minimum(history.latest, previous) - np.minimum(by_roughness, by_spread + below),
        np.maximum(history.latest, previous) + np.minimum(by_roughness, by_spread + above),
    )

    low, high = np.maximum(average.low, present.low), np.minimum(average.high, present.high)
    has_moved = (low > high) | (abs(history.latest - np.clip(history.latest, average.low, average.high)) > by_roughness)
    sharper = either(present.high - present.low <= average.high - average.low, present, average)
    agreed = Estimate(np.clip(sharper.value, low, high), sharper.error, low, high)
    return either(has_moved, present, agreed).only((count > 0) & (history.misses < STALE))


def of_values(name: str, state: DualState, given: Any) -> Estimate:
    value, measured = map(np.asarray, values_of(name, state, given))
    return exactly(value).only(measured)


def of_sample(name: str, state: DualState, given: Any, alpha: float) -> Estimate:
    """Where the population's value lies. A row that is given more than once has the interval of its last entry."""
    value, measured = map(np.asarray, values_of(name, state, given))
    low, high = interval(given, alpha, name)
    if given.index is not None:
        rows, ends = np.asarray(given.index), np.full((2, *state.shape), np.nan)
        present = (np.isfinite(low) | np.isfinite(high)).reshape(*rows.shape, -1).any(-1)
        ends[:, rows[present]] = low[present], high[present]
        low, high = ends
    return Estimate(value, (high - low) / 2, low, high).only(measured)
