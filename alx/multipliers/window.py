"""The open window: what has been observed since the last update, and the counts."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from alx._numerics import exponent, is_finite, plus, ratio
from alx._trees import select
from alx.multipliers.sums import Sum

WEIGHT_MEMORY = 1000  # Observations in the typical weight: enough that one batch's own weight barely moves it.


class Window(NamedTuple):
    """One multiplier's window and counts.

    Attributes:
        total: Σ weight·v over the open window.
        size: Observations in the open window.
        typical_weight: The mean weight of recent observations.
        observations: Observations in all.
        updates: Windows closed.
        updated_at: `Clock.steps` when the last one closed.
        magnitude: The binary exponent of the greatest |v| so far.
    """

    total: Sum
    size: Array
    typical_weight: Array
    observations: Array
    updates: Array
    updated_at: Array
    magnitude: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Window":
        zero, none = jnp.zeros(shape), jnp.zeros(shape, jnp.int32)
        return cls(Sum(zero, zero), none, zero, none, none, none, exponent(zero))

    def typical_with(self, weight: Array) -> Array:
        """The typical weight, once an observation of `weight` is taken in."""
        memory = jnp.minimum(self.observations, jnp.maximum(self.size, WEIGHT_MEMORY)).astype(weight.dtype) + 1
        return self.typical_weight + (weight - self.typical_weight) / memory

    def add(self, violation: Array, weight: Array) -> "Window":
        return self._replace(
            total=self.total.add(weight * violation),
            size=plus(self.size, 1),
            typical_weight=self.typical_with(weight),
            observations=plus(self.observations, 1),
            magnitude=jnp.maximum(self.magnitude, exponent(violation)),
        )

    def mean(self) -> Array:
        """The pooled mean, scaled by how heavy the window is beside a typical one.

        Dividing by the window's own weight would hold the mean of the windows' means, not the pooled mean.
        """
        return ratio(self.total.high, self.size.astype(self.typical_weight.dtype) * self.typical_weight)

    def closed(self, step: Array) -> "Window":
        blank = Window.empty(self.size.shape)
        return self._replace(
            total=blank.total, size=blank.size, updates=plus(self.updates, 1), updated_at=blank.size + step
        )


class Clock(NamedTuple):
    """What is counted once for a whole state.

    Attributes:
        examples: Examples in the open window.
        loss: The mean of the finite losses in the latest window that had any.
        losses: How many the open window has had.
        steps: Observations of which some element was taken in.
        updates: Windows closed.
        skipped: Elements left out.
    """

    examples: Sum
    loss: Array
    losses: Array
    steps: Array
    updates: Array
    skipped: Array

    @classmethod
    def at_start(cls) -> "Clock":
        zero, none = jnp.zeros(()), jnp.zeros((), jnp.int32)
        return cls(Sum(zero, zero), zero, none, none, none, none)

    def add(self, examples: Sum, loss: Array) -> "Clock":
        losses = plus(self.losses, 1)
        share = 1 / losses.astype(loss.dtype)
        mean = (1 - share) * self.loss + share * loss
        clock = select(is_finite(mean), self._replace(loss=mean, losses=losses), self)
        return clock._replace(examples=self.examples.add(examples.high).add(examples.low), steps=plus(self.steps, 1))

    def skip(self, elements: Array) -> "Clock":
        return self._replace(skipped=plus(self.skipped, jnp.count_nonzero(elements)))

    def closed(self) -> "Clock":
        blank = Clock.at_start()
        return self._replace(examples=blank.examples, losses=blank.losses, updates=plus(self.updates, 1))
