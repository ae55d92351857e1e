"""The window, which holds the observations since the last update, and the cadence, which says when it closes.

By default a window closes at every observation. With `update_examples` it stays open until it has seen that many.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from alx import _checks
from alx._arrays import plus, ratio
from alx._replicas import AxisName

WEIGHT_SPAN = 1000  # The typical weight averages this many observations, so that one batch barely moves it.


class Sum(NamedTuple):
    """A compensated sum: the number `high + low`, where `low` holds what rounding dropped from `high`.

    In plain float32, a window of a million observations, or of a billion tokens, would lose most of its terms.

    References:
        Dekker, 1971. A floating-point technique for extending the available precision.
    """

    high: Array
    low: Array

    @classmethod
    def of_count(cls, count: Any) -> "Sum":
        """A count of up to 2⁴⁴ as two floats, each of which can be summed over replicas without rounding."""
        high = count // 2**20 * 2**20
        return cls(jnp.asarray(high, float), jnp.asarray(count - high, float))

    def add(self, term: Array) -> "Sum":
        high, error = _two_sum(self.high, term)
        return Sum(*_two_sum(high, self.low + error))

    def reaches(self, other: "Sum") -> Array:
        return (self.high - other.high) + (self.low - other.low) >= 0


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """a + b, and its exact rounding error."""
    total = a + b
    a_is_larger = abs(a) >= abs(b)
    return total, jnp.where(a_is_larger, b, a) - (total - jnp.where(a_is_larger, a, b))


class Window(NamedTuple):
    """The open window of each multiplier, and its counts over the whole run.

    Attributes:
        total: Σ weight·v over the open window.
        size: The number of observations in the open window.
        typical_weight: The mean weight of recent observations.
        observations: The number of observations in the whole run.
        updates: The number of times that this multiplier has been updated.
        updated_at: The value of `Clock.steps` at its last update.
    """

    total: Sum
    size: Array
    typical_weight: Array
    observations: Array
    updates: Array
    updated_at: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Window":
        zero, no_count = jnp.zeros(shape), jnp.zeros(shape, jnp.int32)
        return cls(Sum(zero, zero), no_count, zero, no_count, no_count, no_count)

    def typical_with(self, weight: Array) -> Array:
        """The typical weight, once an observation of `weight` has been added."""
        span = jnp.minimum(self.observations, jnp.maximum(self.size, WEIGHT_SPAN)).astype(weight.dtype) + 1
        return self.typical_weight + (weight - self.typical_weight) / span

    def add(self, violation: Array, weight: Array) -> "Window":
        return self._replace(
            total=self.total.add(weight * violation),
            size=plus(self.size, 1),
            typical_weight=self.typical_with(weight),
            observations=plus(self.observations, 1),
        )

    def mean(self) -> Array:
        """The window's weighted mean of v, times its mean weight over the typical weight.

        That factor makes a window with more data behind it count for more. Without it, λ would settle where the
        plain mean of the windows is 0, which is not where the weighted mean of all the data is 0.
        """
        return ratio(self.total.high, self.size.astype(self.typical_weight.dtype) * self.typical_weight)

    def closed(self, step: Array) -> "Window":
        empty = Window.empty(self.size.shape)
        return self._replace(
            total=empty.total, size=empty.size, updates=plus(self.updates, 1), updated_at=empty.size + step
        )


class Clock(NamedTuple):
    """What is counted once for all the multipliers of a state.

    Attributes:
        examples: The number of examples in the open window.
        loss: The mean of the finite losses in the latest window that had any, or 0 if none has had one.
        losses: The number of finite losses in the open window.
        steps: The number of observations in which some element was measured and finite.
        updates: The number of windows that have closed. A bound's schedule is a function of it.
        skipped: The number of observed elements that were left out.
    """

    examples: Sum
    loss: Array
    losses: Array
    steps: Array
    updates: Array
    skipped: Array

    @classmethod
    def at_start(cls) -> "Clock":
        zero, no_count = jnp.zeros(()), jnp.zeros((), jnp.int32)
        return cls(Sum(zero, zero), zero, no_count, no_count, no_count, no_count)

    def add_examples(self, examples: Sum) -> "Clock":
        return self._replace(examples=self.examples.add(examples.high).add(examples.low))

    def add_step(self, loss: Array | None) -> "Clock":
        """Count a step, and add its loss to the window's mean if there is one and it is finite."""
        clock = self._replace(steps=plus(self.steps, 1))
        if loss is None:
            return clock
        share = 1 / (self.losses.astype(loss.dtype) + 1)
        mean = (1 - share) * self.loss + share * loss
        is_finite = jnp.isfinite(mean)
        return clock._replace(loss=jnp.where(is_finite, mean, self.loss), losses=plus(self.losses, is_finite))

    def add_skipped(self, elements: Array) -> "Clock":
        return self._replace(skipped=plus(self.skipped, jnp.count_nonzero(elements)))

    def closed(self) -> "Clock":
        empty = Clock.at_start()
        return self._replace(examples=empty.examples, losses=empty.losses, updates=plus(self.updates, 1))


def cadence_of(update_examples: ArrayLike, world_size: ArrayLike, axis_name: AxisName) -> Sum:
    """How many examples each process must count before a window closes: ⌈update_examples / world_size⌉.

    It is infinite if the cadence is off. It is NaN if a setting would have been refused, had it not been traced.
    """
    limit, world = _count("update_examples", update_examples), _count("world_size", world_size)
    is_valid = _checks.require((limit <= 0) | (world > 0), "world_size", world_size, "above 0 with a cadence")
    if axis_name is not None:
        expected = "1 with axis_name, which already sums num_examples over replicas"
        is_valid &= _checks.require(world == 1, "world_size", world_size, expected)
    with jax.numpy_dtype_promotion("standard"):
        each = Sum.of_count(-(-limit // world.clip(min=1)))
    return each._replace(high=_checks.poison(is_valid, jnp.where(limit <= 0, jnp.inf, each.high)))


def batch_examples(num_examples: ArrayLike) -> Sum:
    """The number of examples behind an observation. It is NaN if `num_examples` is traced and not finite."""
    count = _count("num_examples", num_examples)
    _checks.require(count > 0, "num_examples", num_examples, "above 0 when a violation is given")
    return Sum.of_count(count)


def _count(name: str, value: ArrayLike) -> Any:
    """A scalar in a type that is wide enough for `Sum.of_count`. A large integer would be rounded in float32."""
    count = _checks.scalar(name, value)
    if _checks.is_traced(count):
        return count if count.dtype.itemsize >= 4 else count.astype(float)
    _checks.require(abs(count) < np.inf, name, value, "finite")
    return count.astype(np.int64 if count == count.round() else np.float64)
