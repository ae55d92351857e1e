"""The default rule: an augmented Lagrangian whose coefficient is measured, and normalised as in AdaGrad."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from alx import _checks
from alx._numerics import greatest, plus, ratio, running_rms, toward
from alx.methods.protocol import Feedback, Method, Reading, common_settings

INTEGRAL_TIME = 30
CEILING, CEILING_AT_REST, CEILING_ON_VALUES = 1.5, 15, 20
FORGETTING, ACCUMULATION, NEGLIGIBLE = 0.25, 0.04, 1e-3
WINDOW, WINDOW_GROWTH, LONG_WINDOW = 30, 0.1, 500
OUTLIER = 20
APPROACH = 100
MOST_SECANTS, SECANT_SHARE, FIRST_GUESS = 1000, 0.6, 1e-3


class Row(NamedTuple):
    """What `auto` keeps for each multiplier."""

    first_violation: Array
    mean_error: Array


class Shared(NamedTuple):
    """What `auto` keeps once for a whole state."""

    updates: Array
    approach_left: Array
    gradient_ratio: Array
    opposition: Array
    loss_mean: Array
    loss_deviation: Array
    violation_rms: Array
    error_rms: Array
    normaliser: Array
    authority: Array


def rms(x: Array, among: Array) -> Array:
    x = jnp.where(among, x, 0)
    size = abs(x).max()
    return size * jnp.sqrt(jnp.sum(ratio(x, size) ** 2) / jnp.maximum(among.sum(dtype=x.dtype), 1))


class Auto(Method):
    gain: Array
    approach_steps: Array
    reads_gradients: ClassVar[bool] = True

    def init(self, multiplier: Array, equality: bool) -> Row:
        return Row(jnp.zeros_like(multiplier), jnp.zeros_like(multiplier))

    def init_shared(self) -> Shared:
        return Shared(jnp.zeros((), jnp.int32), jnp.ones(()), *[jnp.zeros(())] * 8)

    def penalty_all(self, multiplier: Array, memory: Row, shared: Shared, violation: Array, equality: bool) -> Array:
        error = lax.stop_gradient(violation) - memory.first_violation * shared.approach_left**2
        weight = multiplier + shared.authority * ratio(error, jnp.hypot(shared.normaliser, error))
        cap = jnp.inf if self.max_multiplier is None else self.max_multiplier
        return jnp.clip(weight, -cap if equality else 0, cap) * violation

    def read(self, shared: Shared, reading: Reading) -> Shared:
        old = shared.gradient_ratio
        both = (old > 0) & (reading.ratio > 0)
        return shared._replace(
            gradient_ratio=jnp.where(both, jnp.sqrt(old) * jnp.sqrt(reading.ratio), jnp.maximum(old, reading.ratio)),
            opposition=toward(shared.opposition, reading.opposition, jnp.where(both, 0.5, jnp.sign(reading.ratio))),
        )

    def update_all(self, multiplier: Array, memory: Row, feedback: Feedback, seen: Array) -> tuple[Array, Row, Shared]:
        old: Shared = feedback.shared
        v, updates = feedback.violation, plus(old.updates, 1)
        t = updates.astype(float)
        active = seen & (feedback.equality | (multiplier > 0) | (v > 0))
        active = jnp.where(active.any(), active, greatest(v, seen))
        first = jnp.where(updates == 1, v if feedback.equality else jnp.maximum(v, 0), memory.first_violation)
        last = jnp.hypot(old.normaliser, old.error_rms)
        limit = jnp.where(last > 0, OUTLIER * last, jnp.inf)
        error = jnp.clip(v - first * old.approach_left**2, -limit, limit)

        long, short = jnp.maximum(1 / t, 1 / LONG_WINDOW), jnp.maximum(1 / t, 1 / (WINDOW + WINDOW_GROWTH * t))
        deviation = feedback.loss - old.loss_mean
        loss_deviation = running_rms(old.loss_deviation, jnp.sqrt(1 - long) * deviation, long)
        violation_rms = running_rms(old.violation_rms, rms(v, active), long)
        secant = ratio(loss_deviation, violation_rms * active.sum(dtype=v.dtype))
        is_read, stationarity = old.gradient_ratio > 0, jnp.maximum(old.opposition, 0) ** 2
        by_gradients = jnp.minimum(old.gradient_ratio, jnp.where(secant > 0, MOST_SECANTS * secant, jnp.inf))
        by_values = jnp.where(secant > 0, SECANT_SHARE * secant, ratio(FIRST_GUESS, violation_rms))
        size = rms(multiplier, active)
        authority = self.gain * jnp.where(is_read, by_gradients * (1 + stationarity), jnp.maximum(by_values, size))
        ceiling = jnp.where(secant > 0, CEILING_ON_VALUES * by_values, jnp.inf)
        ceiling = jnp.where(is_read, CEILING * by_gradients * (1 + CEILING_AT_REST * stationarity), ceiling)

        moved = feedback.clip(multiplier + old.authority * ratio(error, last) / INTEGRAL_TIME)
        moved /= jnp.maximum(ratio(rms(moved, active), ceiling), 1)
        error = jnp.where(feedback.equality | (moved > 0), error, jnp.maximum(error, 0))
        mean_error = toward(memory.mean_error, error, short)
        error_rms = running_rms(old.error_rms, rms(error, active), short)
        persistence = jnp.minimum(ratio(rms(mean_error, active), jnp.hypot(error_rms, NEGLIGIBLE * old.normaliser)), 1)
        kept = jnp.sqrt(1 - FORGETTING * persistence**4) * old.normaliser
        length = jnp.where(self.approach_steps < 0, APPROACH, self.approach_steps)
        shared = old._replace(
            updates=updates,
            approach_left=jnp.maximum(old.approach_left - 1 / jnp.maximum(length, 1), 0),
            loss_mean=old.loss_mean + long * deviation,
            loss_deviation=loss_deviation,
            violation_rms=violation_rms,
            error_rms=error_rms,
            normaliser=jnp.hypot(kept, ACCUMULATION**0.5 * rms(error, active)),
            authority=authority,
        )
        return moved, Row(first, mean_error), shared


def resumed(multiplier: Array, violation: Array, updates: Array, violation_rms: Array) -> tuple[Row, Shared]:
    """The memories with which a run goes on from these multipliers, with no approach and no jump."""
    zero = jnp.zeros(())
    size = rms(multiplier, multiplier != 0)
    shared = Shared(updates, *[zero] * 5, violation_rms, violation_rms, violation_rms, size)
    return Row(jnp.zeros_like(multiplier), jnp.zeros_like(violation)), shared


def auto(
    gain: float = 1.0,
    approach_steps: int | None = None,
    update_examples: int = 1,
    max_multiplier: float | None = None,
) -> Method:
    """The default: an augmented Lagrangian that measures its own scale.

    Args:
        gain: Scales how hard the rule pushes. It has no units.
        approach_steps: The number of updates over which a bound that starts out broken is tightened. None chooses it.
        update_examples: Examples per window. It does best when it updates at every step of the optimizer.
        max_multiplier: A cap on |λ|.

    Example:
        >>> tx = alx.constrained(optax.sgd(0.05), lambda x: x, alx.at_most(1.0, method=alx.methods.auto()))
        >>> def step(carry, _):
        ...     x, opt_state = carry
        ...     update, opt_state = tx.update(x - 3, opt_state, x)  # The loss is ½(x − 3)².
        ...     return (x + update, opt_state), None
        >>> (x, opt_state), _ = jax.lax.scan(step, (0.0, tx.init(0.0)), length=1000)
        >>> print(f"{x:.3f} {opt_state.duals.multiplier:.3f}")
        1.000 2.000
    """
    if approach_steps is None:
        steps = _checks.finite("approach_steps", -1.0)
    else:
        steps = _checks.setting("approach_steps", approach_steps, at_least=0)
    return Auto(_checks.setting("gain", gain, above=0), steps, **common_settings(update_examples, max_multiplier))
