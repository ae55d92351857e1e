"""How large λ has reason to be: by the gradients if they have been read, else by the values, else by a search."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from alx._numerics import ramp, ratio, toward
from alx.methods.self_tuning import constants as c
from alx.methods.self_tuning.signals import Course, Focus, Gradients, Loss, Row


class Allowance(NamedTuple):
    """Four sizes of λ.

    Attributes:
        unit: The λ at which the penalty's gradient is as large as the loss's.
        useful: The most that the optimizer can make use of.
        ceiling: The most that is allowed while the violation lasts.
        holding: The λ that would keep a slack v from rising, for as long as it is on its way to the bound.
    """

    unit: Array
    useful: Array
    ceiling: Array
    holding: Array


def chord_of(course: Course, loss: Loss, focus: Focus) -> Array:
    """The unit by values: how far the loss has moved, over the size of v, or if it is smooth, over how far v has."""
    moved = jnp.where(course.range.spread > 0, ramp(ratio(course.range.spread, course.span)), 1)
    return c.CHORD * ratio(loss.range.spread, course.span * moved ** (loss.smooth**2)) / focus.rows


def allowance(course: Course, loss: Loss, gradients: Gradients, prior: Array, focus: Focus, rise: Array) -> Allowance:
    """`rise` is how far v's level is above that of a few steps ago."""
    read, chord, rough = gradients.unit > 0, chord_of(course, loss, focus), 1 - course.smooth
    # A gradient that is mostly noise seems larger than it is, and its unit smaller. The chord does not.
    unit = jnp.maximum(jnp.maximum(gradients.unit, prior), chord * jnp.where(read, jnp.maximum(rough, c.FLAT), 1))
    opposition = jnp.where(read, jnp.maximum(gradients.opposition, 0), c.UNSEEN_OPPOSITION)
    doubt = 1 - course.smooth * (1 - loss.smooth)
    # A noisy v that stays as great as ever against the loss has a price far above its unit.
    stalled = rough * ramp(ratio(course.size, course.span))
    trust = jnp.maximum(loss.smooth, stalled * ramp(course.behind / c.LATE))
    trust = jnp.where(read | (loss.trend > 0), trust * opposition, 0)
    useful = unit * (opposition**2 + c.MARGIN + c.CATCH_UP * course.behind + c.DOUBT * doubt + c.TRUST * trust)
    # The chord is no more than a guess, and understates the price more and more as the violation shrinks.
    leeway = c.CHORD * jnp.sqrt(jnp.maximum(ratio(course.span, course.scale), 1))
    ceiling = jnp.where(read, useful + unit * c.TRUST * opposition * stalled, leeway * useful)
    # At a constraint's own minimum, as a KL's at the start, the gradients' ratio is boundless. The chord is not.
    by_gradients = jnp.minimum(opposition * gradients.unit, c.HOLD * chord)
    by_values = c.HOLD * unit * course.signal * ramp(c.LEAD * ratio(rise - course.noise / 2, course.span))
    holding = course.far * jnp.where(read, by_gradients, by_values)
    return Allowance(unit, useful, jnp.maximum(ceiling, prior), holding)


def learnt(prior: Array, height: Array, held: Array, unmet: Array, focus: Focus) -> Array:
    """A λ that holds the bound is a unit too, and the only one left once an exact loss has stopped moving.

    A smaller one lowers the unit, unless it leaves the bound `unmet`, as an equality's does while it changes sign.
    """
    follows = focus.engaged & ((height < prior) | held)
    return jnp.where(follows, toward(prior, height, c.SLOW * (1 - unmet)), prior)


def searched(prior: Array, height: Array, course: Course, focus: Focus, row: Row, bound: Array, age: Array) -> Array:
    """The next guess at λ's unit, when there is nothing to measure it by."""
    goes_on = (course.behind > 0) & (prior * course.span < jnp.where(course.stride > 0, c.LAST_GUESS, 1))
    race = jnp.maximum(ratio(focus.rms(row.last), jnp.maximum(course.size, c.RACING * course.span)), 1) ** course.smooth
    race = jnp.where(focus.engaged & (age <= c.YOUNG), race, 1)
    guess = prior * race + jnp.where(goes_on, c.SEARCH, 0) * jnp.maximum(height - prior, 0)
    # A start on the boundary shows only rounding error, which is no guide to the violation's scale.
    first = ratio(c.FIRST_GUESS / focus.rows, jnp.maximum(course.span, focus.rms(bound) / 10))
    # Once there is a λ, a v that has converged must not pass for one in tiny units.
    return jnp.where((prior == 0) | (focus.rms(row.integral) == 0), jnp.maximum(guess, first), guess)
