"""What is recorded for each multiplier: its open window, and the recent history that reports read."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from alx._numerics import ratio, running_rms
from alx.multipliers.sums import Sum

WEIGHT_MEMORY = 1000  # Observations over which the typical weight is averaged.
SWING_LENGTH = 4  # Observations on one side of the bound before a crossing counts as a swing.


class Ledger(NamedTuple):
    """One multiplier's record. Checkpoints store it packed, so the order of the fields is part of the format."""

    window_sum: Array  # Σ weight·v over the open window.
    window_sum_low: Array
    window_size: Array  # Observations in the open window.
    window_size_low: Array
    typical_weight: Array
    observations: Array
    updates: Array
    updated_at: Array  # The state's count of steps at the last update.
    misses: Array  # Non-finite observations in a row.
    last: Array  # The latest v.
    mean: Array  # Of recent v.
    spread: Array  # RMS of recent v about that mean.
    jitter: Array  # RMS of recent changes in v from one observation to the next.
    streak: Array  # Observations in a row on one side of the bound, signed like v.
    swings: Array
    peak: Array  # The greatest |v|.
    least: Array  # |mean| when it last fell by a tenth, or changed sign.
    since_least: Array  # Observations since then.
    past_mean: Array  # Mean v over about the last quarter of the run.
    past_size: Array  # Mean |v| over the same.
    past_multiplier: Array  # Mean |λ| over the same.


def recent_rate(observations: Array) -> Array:
    """The weight of the newest observation in a mean over the last tenth of the run, or the last 100 steps."""
    return (10 / (observations + 9)).clip(min=0.01)


def past_rate(observations: Array) -> Array:
    """Likewise for a mean over the last quarter of the run."""
    return 4 / (observations + 3)


def typical_weight(ledger: Ledger, weight: Array) -> Array:
    """The mean weight of an observation, with one of `weight` taken in."""
    memory = jnp.minimum(ledger.observations, jnp.maximum(ledger.window_size, WEIGHT_MEMORY)) + 1
    return ledger.typical_weight + (weight - ledger.typical_weight) / memory


def add_to_window(ledger: Ledger, violation: Array, weight: Array) -> Ledger:
    total = Sum(ledger.window_sum, ledger.window_sum_low).add(weight * violation)
    size = Sum(ledger.window_size, ledger.window_size_low).add(jnp.ones_like(weight))
    return ledger._replace(
        window_sum=total.high,
        window_sum_low=total.low,
        window_size=size.high,
        window_size_low=size.low,
        typical_weight=typical_weight(ledger, weight),
        observations=ledger.observations + 1,
    )


def window_mean(ledger: Ledger) -> Array:
    """The window's pooled mean, scaled by how heavy the window is beside a typical one.

    Dividing by the window's own weight would hold the mean of the windows' means, not the pooled mean.
    """
    return ratio(ledger.window_sum, ledger.window_size * ledger.typical_weight)


def empty_window(ledger: Ledger) -> Ledger:
    zero = jnp.zeros_like(ledger.window_sum)
    return ledger._replace(window_sum=zero, window_sum_low=zero, window_size=zero, window_size_low=zero)


def add_to_history(ledger: Ledger, violation: Array, weight: Array, multiplier: Array) -> Ledger:
    """Remember an observation that `add_to_window` has counted."""
    first = ledger.observations == 1
    rate = jnp.minimum(recent_rate(ledger.observations) * weight / ledger.typical_weight, 1)
    slow_rate = past_rate(ledger.observations)
    weighted_rate = jnp.minimum(slow_rate * weight / ledger.typical_weight, 1)
    side = jnp.where(violation > 0, 1.0, -1.0)
    crossed = side * ledger.streak < 0
    mean = (1 - rate) * ledger.mean + rate * violation
    progress = first | (mean * ledger.mean <= 0) | (abs(mean) < 0.9 * ledger.least)
    return ledger._replace(
        misses=jnp.zeros_like(violation),
        last=violation,
        mean=mean,
        spread=running_rms(ledger.spread, jnp.where(first, 0, violation - ledger.mean), rate),
        jitter=running_rms(ledger.jitter, jnp.where(first, 0, violation - ledger.last), rate),
        streak=jnp.where(crossed, side, ledger.streak + side),
        swings=ledger.swings + jnp.where(crossed & (abs(ledger.streak) >= SWING_LENGTH), 1.0, 0.0),
        peak=jnp.maximum(ledger.peak, abs(violation)),
        least=jnp.where(progress, abs(mean), ledger.least),
        since_least=jnp.where(progress, 0, ledger.since_least + 1),
        past_mean=(1 - weighted_rate) * ledger.past_mean + weighted_rate * violation,
        past_size=(1 - slow_rate) * ledger.past_size + slow_rate * abs(violation),
        past_multiplier=(1 - slow_rate) * ledger.past_multiplier + slow_rate * abs(multiplier),
    )
