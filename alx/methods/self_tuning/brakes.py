"""What holds `auto` back: damping of its gain, a retreat from divergence, and a ceiling on λ."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from alx._numerics import ramp, ratio
from alx.methods.self_tuning import constants as c
from alx.methods.self_tuning.signals import Course


class Damping(NamedTuple):
    """The gain, and the two things that lower it. Both give way while v persists.

    Attributes:
        gain: λ per unit of v.
        calm: How many times over v's noise is counted, less 1. It grows by the step, as in Kesten's rule.
        stiffness: What ringing has added to the gain's inverse. It grows geometrically.
    """

    gain: Array
    calm: Array
    stiffness: Array

    @property
    def holds(self) -> Array:
        """Whether v has long shown no bias."""
        return self.calm > c.HELD

    def add(self, course: Course, reach: Array, engaged: Array, steps: Array, age: Array) -> "Damping":
        """At its greatest, the gain lets a typical v move λ by `reach`."""
        calm = (1 + self.calm) * (1 - c.RECOVERY * course.agreement) + 1 / c.CALMING - 1
        calm = calm.clip(0, age / c.INTEGRAL_TIME)  # The integral cannot average over more than the run.
        noise = (1 + calm) * jnp.maximum(course.noise, course.din)
        least = ratio(jnp.maximum(jnp.maximum(course.size, c.JOLT * course.stride), noise), reach)
        # A turn against the past counts at once if it is no noise, and no slow swing, which needs more gain, not less.
        turn = -course.agreement * ratio(course.scale, jnp.maximum(course.echo, course.noise)) - course.lasting
        # A swing that halving the gain leaves as great as ever is the data's, as when two sources take turns.
        ringing = jnp.where(self.stiffness * ratio(course.size, course.span) ** 2 < least, course.ringing, 0)
        rings = c.DAMPING * jnp.maximum(jnp.maximum(turn * course.signal, ringing) - c.CHANCE, 0)
        # A row shows what a gain has done only at its next visit, so the gain may rise no faster than visits come.
        persists = c.RECOVERY * ramp(course.agreement) * ratio(course.scale, course.span).clip(c.CREEP, 1) / steps
        adapted = (self.stiffness + rings * (self.stiffness + least)) * (1 - persists)
        stiffness = jnp.where(engaged, adapted, self.stiffness * (1 - c.LONG))
        return Damping(ratio(jnp.sign(reach), least + stiffness), calm, stiffness)


class Retreat(NamedTuple):
    """Under SGD too great a λ makes the step diverge. The violation then grows geometrically.

    Attributes:
        last: The latest violation, in the direction that λ pushes against, outlier or not.
        growth: The factor by which it has grown, in steps that each added a good share to it.
        limit: What λ has been held to since it diverged, or 0.
    """

    last: Array
    growth: Array
    limit: Array

    def add(self, violation: Array, usual: Array, height: Array, engaged: Array, age: Array) -> "Retreat":
        step = jnp.minimum(ratio(violation, jnp.maximum(self.last, usual)), c.SURGE[1])
        growth = jnp.where((step > c.SURGE[0]) & (age > c.YOUNG), jnp.maximum(self.growth, 1) * step, 0)
        eased = jnp.where(engaged, self.limit * (1 + 1 / age), 0)  # A falling learning rate may make room.
        diverges = (growth >= c.DIVERGENCE) & (self.growth < c.DIVERGENCE)
        return Retreat(violation, jnp.minimum(growth, c.DIVERGENCE), jnp.where(diverges, height / c.RETREAT, eased))


def strain_of(height: Array, ceiling: Array, course: Course, retreat: Retreat) -> Array:
    """How many times too high λ is: for its ceiling as far as the violation lasts, or for the retreat's limit."""
    return jnp.maximum(ramp(course.lasting / c.UNMET) ** 2 * ratio(height, ceiling), ratio(height, retreat.limit))
