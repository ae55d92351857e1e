"""PI control of the multiplier, with a gain that tunes itself. docs/mathematics.md explains the rule.

Times are in training steps, and every other constant is a pure number, so units drop out.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from alx._numerics import running_rms
from alx.methods.protocol import Feedback, Method, common_settings

FAST, SIZE, TYPICAL, SLOW = 0.15, 0.1, 0.05, 0.01  # Rates of the running means.
INTEGRAL_TIME = 50
WARM_UP = 20
LONGEST_STEP = 10  # An update stands for at most this many steps, however long its window was.
FIRST_SHARE = 3e-3  # The penalty starts at this share of the loss.
UNKNOWN_LOSS = (0.1, 100.0)  # Where a loss that is missing, or starts at 0, is taken to lie.


class Trend(NamedTuple):
    """A running mean, and the running mean of that, which lags behind it."""

    mean: Array
    lagged: Array

    def add(self, sample: Array, rate: Array) -> "Trend":
        mean = self.mean + rate * (sample - self.mean)
        return Trend(mean, self.lagged + rate * (mean - self.lagged))

    def slope(self, rate: float) -> Array:
        return (self.mean - self.lagged) * (rate / (1 - rate))


class Memory(NamedTuple):
    """Checkpoints store this packed, so the order of the fields is part of the format."""

    integral: Array
    gain: Array
    typical: Array  # Recent |λ|.
    age: Array
    first_loss: Array  # Its size; 0 if it was missing, or no guide to the later ones.
    peak: Array  # The greatest |v|.
    size: Array  # Recent RMS of v.
    bias: Array  # Slow mean of v / size.
    fast_mean: Array
    fast_lagged: Array
    slow_mean: Array
    slow_lagged: Array
    loss_mean: Array
    loss_lagged: Array
    side: Array  # Slow mean of the sign of v.

    @property
    def fast(self) -> Trend:
        return Trend(self.fast_mean, self.fast_lagged)

    @property
    def slow(self) -> Trend:
        return Trend(self.slow_mean, self.slow_lagged)

    @property
    def loss(self) -> Trend:
        return Trend(self.loss_mean, self.loss_lagged)


def listen(old: Memory, feedback: Feedback, loss: Array, steps: Array) -> tuple[Memory, Array]:
    """Take a violation into the running statistics, and return it with an outlier cut down to size."""
    first, age = old.age == 0, old.age + steps
    violation = jnp.where(first, feedback.violation, feedback.violation.clip(-10 * old.peak, 10 * old.peak))
    # A start on the boundary shows only rounding error, which is no guide to the violation's scale.
    least_peak = jnp.where(feedback.bound == 0, 1e-4, 0.1 * abs(feedback.bound))
    peak = jnp.maximum(jnp.maximum(old.peak, least_peak), abs(violation))

    def rate(per_step: float) -> Array:
        return jnp.maximum(rate_over(steps, per_step), steps / age)

    size = running_rms(old.size, violation, rate(SIZE))
    size = jnp.maximum(size, 1e-4 * peak)  # Chasing what is left would only drive the gain to instability.
    began_near_zero = (age <= WARM_UP) & (abs(loss) > 100 * old.first_loss)  # As a policy gradient's surrogate does.
    return Memory(
        old.integral,
        old.gain,
        old.typical,
        age,
        jnp.where(first, abs(loss), jnp.where(began_near_zero, 0, old.first_loss)),
        peak,
        size,
        old.bias + rate_over(steps, SLOW) * (violation / size - old.bias),
        *old.fast.add(violation, rate(FAST)),
        *old.slow.add(violation, rate(SLOW)),
        *old.loss.add(loss, rate(SLOW)),
        old.side + rate_over(steps, SLOW) * (jnp.sign(violation) - old.side),
    ), violation


def rate_over(steps: Array, per_step: float) -> Array:
    """The rate that gives a running mean the same lag when it is updated once in `steps`."""
    return steps * per_step / (1 - per_step + steps * per_step)


def loss_scale(memory: Memory, guess: float) -> Array:
    return jnp.where(memory.first_loss == 0, guess, memory.first_loss)


def gain_growth(old: Memory, new: Memory, violation: Array) -> Array:
    """d log(gain) per step: up while the violation keeps its sign, down while it swings."""
    error = violation / new.size
    agreement = (error * (old.fast.lagged / new.size)).clip(-1, 1)
    # No more gain is needed for a violation that will be gone in 80 steps.
    level = jnp.where(new.fast.mean == 0, 1, new.fast.mean)
    need = jnp.where(agreement > 0, (1 + 70 * new.fast.slope(FAST) / level).clip(0, 1), 1)
    # Under heavy noise a bias shows only in the slow mean.
    noisiness = jnp.maximum(1 - abs(new.fast.lagged) / new.size, 0)
    return 0.07 * need * agreement + 0.04 * noisiness * error * old.bias / (abs(old.bias) + 0.05)


def is_enough(multiplier: Array, new: Memory, loss: Array) -> Array:
    """Whether the penalty already outweighs the loss and the violation is falling, so that λ should wait.

    Adam moves no faster for a greater λ, and remembers its size for thousands of steps afterwards.
    """
    side = jnp.sign(multiplier)
    fall, recent_fall = -side * new.slow.slope(SLOW), -side * new.fast.slope(FAST)
    outweighs = abs(multiplier) * new.size > jnp.maximum(loss_scale(new, UNKNOWN_LOSS[1]), abs(loss))
    overpays = abs(multiplier) * fall > 10 * abs(new.loss.slope(SLOW))
    # With no loss to go by: the fall is not speeding up with λ, and will cover half of v before it levels off.
    slowing = jnp.maximum(SLOW * (1 - recent_fall / jnp.where(fall > 0, fall, 1)), 1e-4)
    coasts = (recent_fall < 4 * fall) & (recent_fall > 0.5 * new.size * slowing)
    falling = (side * new.fast.lagged > 0.8 * new.size) & (fall > 1e-5 * new.size)
    return falling & outweighs & jnp.where(new.loss.mean == 0, coasts, overpays)


def is_too_much(old: Memory, violation: Array) -> Array:
    """Whether a violation that λ has long been pushing against has leapt: λ has made the optimizer unstable."""
    level = abs(old.fast.lagged)
    noise = old.size * jnp.sqrt(jnp.maximum(1 - (level / old.size) ** 2, 0))
    # A violation that was already climbing is the loss's doing, unless the penalty is far the greater.
    dwarfs = old.typical * old.size > 1e3 * loss_scale(old, UNKNOWN_LOSS[1])
    resisted = (jnp.sign(violation) * old.side > 0.7) & ((level < 2 * abs(old.slow.mean)) | dwarfs)
    return resisted & (abs(violation) > jnp.maximum(2 * old.size, level + 8 * noise))


class Auto(Method):
    def init(self, multiplier: Array, equality: bool) -> Memory:
        blank = Memory(*[jnp.zeros_like(multiplier)] * len(Memory._fields))
        return blank._replace(integral=multiplier, typical=abs(multiplier))

    def update(self, multiplier: Array, memory: Memory, feedback: Feedback) -> tuple[Array, Memory]:
        old = memory
        steps = jnp.minimum(feedback.steps, LONGEST_STEP).astype(multiplier.dtype)
        loss = jnp.where(jnp.isfinite(feedback.loss), feedback.loss, 0)
        new, violation = listen(old, feedback, loss, steps)
        active = feedback.equality | (multiplier > 0) | (violation > 0)
        time = jnp.where(active & ~is_enough(multiplier, new, loss), steps, 0)

        # The scale of λ. It grows exponentially, and only linearly once the penalty dwarfs the loss.
        typical = old.typical + jnp.where(active, rate_over(steps, TYPICAL), 0) * (abs(multiplier) - old.typical)
        seed = FIRST_SHARE * loss_scale(new, UNKNOWN_LOSS[0]) / new.peak * jnp.minimum(new.age / WARM_UP, 1) ** 4
        scale = jnp.maximum(typical, abs(multiplier)) + seed
        scale = jnp.minimum(scale, 1e4 * jnp.maximum(abs(loss), 1) / new.size)

        gain = jnp.where(new.age <= WARM_UP, jnp.inf, old.gain * jnp.exp(time * gain_growth(old, new, violation)))
        gain = gain.clip(0.04 * scale / new.peak, scale / new.size)
        integral = feedback.clip(old.integral + gain * violation * time / INTEGRAL_TIME)

        unstable = is_too_much(old, violation)
        keep = jnp.where(unstable, old.size / abs(feedback.violation), 1) ** 2
        new = new._replace(integral=keep * integral, gain=keep * gain, typical=keep * typical)
        return new.integral + jnp.where(unstable, 0, gain * violation), new


def auto(*, update_examples: int = 1, max_multiplier: float | None = None) -> Method:
    """The default: the penalty λ·v, with λ set by a PI controller that finds its own gain.

    The gain rises while the violation keeps its sign and falls while it swings. It is measured against λ
    and v themselves, so the units of the loss and of the constraint do not matter. Expect a few hundred
    updates to find λ. Give `observe` the `loss` if you can: it sets the first scale, and stops λ from
    winding up during a long, noisy approach from far outside the bound.

    Args:
        update_examples: Examples per window. It does best when it updates at every step.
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
    return Auto(**common_settings(update_examples, max_multiplier))
