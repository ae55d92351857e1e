"""Where each element's value lies, by its history, by exact values, or by a held-out sample.

docs/verdict.md states the rule. `python -m benchmarks.verdicts` measures what its constants achieve.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from alx.diagnostics.rule import values_of
from alx.measurement.uncertainty import interval
from alx.multipliers.history import FIFTH, FORTIETH, History
from alx.multipliers.sides import excess_over
from alx.multipliers.state import DualState

FEW = 20  # Readings that it takes to measure noise well enough to average it.
STALE = 5  # Non-finite readings in a row after which the earlier ones say nothing about the present.
ALPHA = 0.023  # For each end: two standard errors. It leaves half of 5% for noise that is not Gaussian.
WANDER = 0.7  # The mean's error, as a share of the level's. Independent noise gives 0.43; slow noise needs more.
LEVEL = 0.75  # The level's error, as a share of the noise about it: enough for noise that lasts ten steps.
INDEPENDENCE = 1.3  # Roughness over noise, below which the noise is taken to persist. Gaussian noise has 2.
ROUGHNESS = 5  # Times z², the roughnesses that one reading may be off: enough to recall a rare event for half a run.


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
    """The interval that three spans agree on: the last fifth of the run, its last fortieth, and two readings.

    All widen with the number of `chances` that there are to be wrong.
    """
    z, steps = -special.ndtri(ALPHA / chances), np.maximum(count, 1)
    noise = np.sqrt(np.maximum(history.spread**2 - history.wander**2, 0))  # About the level.
    persistence = np.maximum(quotient(INDEPENDENCE * noise, history.roughness), 1)

    def around(value: Any, error: Any, margin: Any, readings: Any) -> Estimate:
        # A sample that is short of rare events has too small a spread as well, so allow for some more of them.
        unseen = 2 * z**2 * history.jump / readings
        return Estimate(value, error, value - margin + np.minimum(unseen, 0), value + margin + np.maximum(unseen, 0))

    readings = steps * (2 * FIFTH - 1) / FIFTH**2  # In a plain mean that is as precise.
    # The less that averaging shrinks the noise, the fewer independent readings the wander itself rests on.
    shrinkage = np.maximum(1 - quotient(history.wander, history.spread), ALPHA)
    error = np.maximum(history.spread / np.sqrt(readings), WANDER * history.wander / shrinkage)
    fifth = around(history.mean, error, z * error, readings).only(count >= FEW)

    error = LEVEL * persistence * noise * (1 + FORTIETH / steps)
    widening = z / -special.ndtri(ALPHA)  # This error rests on few readings, so its tails are longer than normal.
    fortieth = around(history.level, error, z * widening * error, readings * FIFTH / FORTIETH).only(count >= FEW)

    # Whatever independent noise is like, two readings in a row are k spreads out once in k⁴ at most.
    margin = 2 * chances**0.25 * persistence * history.spread * np.maximum(FEW / steps, 1)
    noisy, exact = around(0, 0, margin, readings), ROUGHNESS * z**2 * history.roughness
    last_two = history.latest, history.latest - history.change
    low, high = (
        np.minimum(*last_two) - np.minimum(exact, -noisy.low),
        np.maximum(*last_two) + np.minimum(exact, noisy.high),
    )
    now = Estimate(history.latest, np.minimum(history.spread, history.roughness), low, high)

    agreed = _cut(_cut(fifth, fortieth), now)
    has_leapt = (history.latest - exact > agreed.high) | (history.latest + exact < agreed.low)
    return either(has_leapt, now, agreed).only((count > 0) & (history.misses < STALE))


def _cut(longer: Estimate, shorter: Estimate) -> Estimate:
    """What both allow; or the shorter span alone, if it shows that the value has moved."""
    low, high = np.maximum(longer.low, shorter.low), np.minimum(longer.high, shorter.high)
    sharper = either(shorter.error <= longer.error, shorter, longer)
    agree = (shorter.low <= longer.value) & (longer.value <= shorter.high)
    return either(agree, Estimate(np.clip(sharper.value, low, high), sharper.error, low, high), shorter)


def quotient(numerator: Any, denominator: Any) -> Any:
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)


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
