"""What holds `auto` back: a ceiling on λ, damping of its gain, and a retreat from divergence."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from alx._numerics import ratio
from alx.methods.self_tuning import constants as c
from alx.methods.self_tuning.signals import Course, Gradients, Loss, ramp


class Allowance(NamedTuple):
    """How large λ has reason to be.

    Attributes:
        unit: The λ at which the penalty's gradient is as large as the loss's.
        useful: The most that the optimizer can make use of.
        ceiling: The most that is allowed while the violation lasts.
    """

    unit: Array
    useful: Array
    ceiling: Array


def allowance(course: Course, loss: Loss, gradients: Gradients, chord: Array, prior: Array) -> Allowance:
    """From the gradients if they have been read, and else from how far the loss and the violation have moved."""
    read = gradients.unit > 0
    unit = jnp.maximum(jnp.where(read, gradients.unit, chord), prior)
    opposition = jnp.where(read, jnp.maximum(gradients.opposition, 0), c.UNSEEN_OPPOSITION)
    doubt = 1 - course.smooth * (1 - loss.smooth)
    trust = jnp.where(read | (loss.trend > 0), loss.smooth * opposition, 0)
    units = opposition**2 + c.MARGIN + c.CATCH_UP * course.behind + c.DOUBT * doubt + c.TRUST * trust
    # The chord is no more than a guess, and understates the price more and more as the violation shrinks.
    by_values = unit * c.CHORD * jnp.sqrt(jnp.maximum(ratio(course.span, course.scale), 1))
    # A gradient that is mostly noise seems larger than it is, and its unit smaller. The chord does not.
    by_gradients = jnp.maximum(unit, chord * (1 - course.smooth))
    return Allowance(unit, units * unit, jnp.maximum(units * jnp.where(read, by_gradients, by_values), prior))


def damped(stiffness: Array, course: Course, scale: Array, rows: Array, age: Array) -> Array:
    """The next `stiffness`, the least v per unit of λ: up while v rings, and down while it persists."""
    lasting = jnp.maximum(course.agreement, course.lasting)
    all_noise = ramp(ratio(course.noise, course.size)) ** 8  # Then rows that share it are as one.
    chance = c.CHANCE * (1 / jnp.sqrt(rows) + all_noise)
    ringing = c.DAMPING * jnp.maximum(ramp(abs(course.coherence)) - lasting - chance, 0)
    # More gain is of no use to a violation that will soon be gone, or all but is. It would only set off ringing again.
    is_gone = (course.size < c.GONE * course.span) & (course.behind < 2)  # If it is stuck, the span is an outlier's.
    stays = ramp(1 - jnp.maximum(c.PROMPT, age / 4) * course.fall) * (~is_gone).astype(float)
    need = course.lasting**2 * stays * ramp(1 - 2 * ringing / c.DAMPING)
    return stiffened(stiffness, course, scale, ringing) * (1 - c.DAMPING * need)


def least_stiffness(course: Course, scale: Array) -> Array:
    """The inverse of the greatest gain: that at which a typical v moves λ by its whole scale, and noise by less."""
    return ratio(jnp.maximum(course.size, jnp.exp(course.calm) * course.noise), scale)


def stiffened(stiffness: Array, course: Course, scale: Array, cut: Array) -> Array:
    return jnp.where(cut > 0, jnp.maximum(stiffness, least_stiffness(course, scale)) * (1 + cut), stiffness)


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

    def add(self, violation: Array, usual: Array, multiplier: Array, engaged: Array, age: Array) -> "Retreat":
        step = jnp.minimum(ratio(violation, jnp.maximum(self.last, usual)), c.SURGE[1])
        growth = jnp.where((step > c.SURGE[0]) & (age > c.YOUNG), jnp.maximum(self.growth, 1) * step, 0)
        eased = jnp.where(engaged, self.limit * (1 + 2 / age), 0)  # A falling learning rate may make room.
        diverges = (growth >= c.DIVERGENCE) & (self.growth < c.DIVERGENCE)
        return Retreat(violation, jnp.minimum(growth, c.DIVERGENCE), jnp.where(diverges, multiplier / c.RETREAT, eased))


def searched(prior: Array, multiplier: Array, course: Course, bound: Array, moved: Array) -> Array:
    """The next guess at λ's unit, when there is nothing to measure it by."""
    penalty, racing = prior * course.span, jnp.maximum(-course.fall - c.SEARCH / 2, 0)
    rate = jnp.where((course.behind > 0) & (penalty < jnp.where(moved, c.LAST_GUESS, 1)), c.SEARCH, 0)
    rate += jnp.where(penalty < c.LAST_GUESS**2, 3 * racing, 0)  # λ must outgrow a v that grows by itself.
    # A start on the boundary shows only rounding error, which is no guide to the violation's scale.
    first = ratio(c.FIRST_GUESS, jnp.maximum(course.span, bound / 10))
    return jnp.maximum(prior + rate * jnp.maximum(multiplier - prior, 0), first)
