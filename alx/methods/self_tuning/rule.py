"""PID control of the multiplier, at a scale that is measured. docs/mathematics.md explains the rule."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from alx._numerics import plus, ratio
from alx.methods.protocol import Feedback, Method, Reading, common_settings
from alx.methods.self_tuning import brakes
from alx.methods.self_tuning import constants as c
from alx.methods.self_tuning.signals import Course, Focus, Gradients, Loss, Row, ramp, rate_over, toward, within

UNPUSHED = 3  # Updates before a guess may act. They show whether the loss moves by itself, even after a rate of 0.


class Shared(NamedTuple):
    """What `auto` keeps once for a whole state.

    Attributes:
        updates: How many it has made.
        course: How the violations behave.
        loss: How the loss moves.
        gradients: What the readings have shown.
        retreat: The watch for divergence.
        prior: A unit that was not measured: a λ that the user set or that has held the bound, or a guess.
        gain: λ per unit of v.
        stiffness: The inverse of the greatest gain at which the loop is thought not to ring.
        strain: What the rule wanted λ to be, over its ceiling. Above 1, the ceiling is holding it.
    """

    updates: Array
    course: Course
    loss: Loss
    gradients: Gradients
    retreat: brakes.Retreat
    prior: Array
    gain: Array
    stiffness: Array
    strain: Array


class Auto(Method):
    reads_gradients: ClassVar[bool] = True

    def init(self, multiplier: Array, equality: bool) -> Row:
        return Row(multiplier, *[jnp.zeros_like(multiplier)] * 4)

    def init_shared(self) -> Shared:
        zero, none = jnp.zeros(()), jnp.zeros((), jnp.int32)
        course, loss = Course._make([zero] * len(Course._fields)), Loss._make([zero] * len(Loss._fields))
        gradients, retreat = Gradients(zero, zero, zero, none - 1), brakes.Retreat(zero, zero, zero)
        return Shared(none, course, loss, gradients, retreat, zero, zero, zero, zero)

    def wants_reading(self, shared: Shared, states: int) -> Array:
        read_at, gradients = shared.gradients.read_at, shared.gradients
        longest = jnp.where((shared.strain > 1) & (gradients.opposition > c.OPPOSED), c.URGENT_GAP, c.LONGEST_GAP)
        # Each state costs a backward pass of its own, so many of them are each read less often.
        gap = jnp.minimum(read_at.astype(float) / c.SPACING, longest.astype(float)) * states**0.5
        is_usual = shared.retreat.last <= c.RETREAT * shared.course.span  # In a divergence, gradients tell nothing.
        return is_usual & ((shared.updates - read_at).astype(float) >= jnp.maximum(gap, 1))

    def read(self, shared: Shared, reading: Reading) -> Shared:
        return shared._replace(gradients=shared.gradients.add(reading, shared.course, shared.updates))

    def lacks_readings(self, shared: Shared) -> bool:
        return bool(shared.gradients.read_at < 0)

    def update_all(self, multiplier: Array, memory: Row, feedback: Feedback, seen: Array) -> tuple[Array, Row, Shared]:
        focus = Focus.on(seen, feedback.equality | (multiplier > 0) | (feedback.violation > 0), feedback.violation)
        rows, shared = listen(multiplier, memory, feedback, focus)
        chord = c.CHORD * ratio(shared.loss.spread, shared.course.span) / focus.rows
        allowed = brakes.allowance(shared.course, shared.loss, shared.gradients, chord, shared.prior)
        scale = scale_of(rows, shared.course, allowed, focus, feedback.equality)
        shared = with_gain(shared, scale, focus, focus.mean(interval(feedback)))
        hold = holding_multiplier(rows, shared, chord, allowed, focus, feedback)
        wanted, integral = control(rows, shared.gain, feedback, focus, scale, hold)
        moved, integral, shared = restrain(wanted, integral, shared, allowed, focus)
        # A λ that is thrown from its height to nothing is ringing too, though v is mostly slack then.
        height = focus.rms(multiplier)
        dropped = ratio(height - focus.rms(moved), jnp.maximum(height, scale)) * (shared.strain <= 1).astype(float)
        not_noise = jnp.maximum(ramp(shared.course.coherence) ** 2, feedback.shared.course.smooth)
        slam = jnp.maximum(dropped / c.SLAM - 1, 0) * not_noise
        stiffness = brakes.stiffened(shared.stiffness, shared.course, scale, slam)
        return moved, rows._replace(integral=integral), shared._replace(stiffness=stiffness)


def interval(feedback: Feedback) -> Array:
    """The steps from one of a row's observations to the next: 1, unless it is indexed or at times absent."""
    return jnp.maximum(ratio(feedback.steps.astype(float), feedback.observations.astype(float)), 1)


def listen(multiplier: Array, rows: Row, feedback: Feedback, focus: Focus) -> tuple[Row, Shared]:
    """Take the violations and the loss into the running statistics, with outliers cut down to size."""
    old: Shared = feedback.shared
    updates, visits = plus(old.updates, 1), feedback.updates.astype(float) + 1
    age, usual = updates.astype(float), old.course.span
    rows = rows._replace(
        **{
            name: jnp.where(visits == 1, feedback.violation, getattr(rows, name))
            for name in ("last", "level", "lagged")
        }
    )
    # Outliers that recur widen the span until they fit. What a divergence leaves behind must not.
    violation = within(feedback.violation, jnp.where(old.retreat.limit > 0, 2, c.OUTLIER) * usual)
    new = rows.add(violation, jnp.maximum(rate_over(interval(feedback).clip(max=c.LONGEST_STEP), c.FAST), 1 / visits))
    course = old.course.add(rows, new, focus, age)
    # A span that an old outlier has left would hold the ceiling down.
    course = course._replace(
        span=jnp.minimum(course.span, jnp.where(old.strain > 1, 3 * c.OUTLIER * course.size, jnp.inf))
    )
    loss = old.loss.add(feedback.loss, age, unpushed=updates <= UNPUSHED)
    outward = focus.mean(jnp.where(rows.integral < 0, -feedback.violation, feedback.violation))
    retreat = old.retreat.add(outward, usual, focus.rms(rows.integral), focus.engaged, age)

    height = focus.rms(multiplier)
    # Only a λ that the user has set is its integral and nothing more.
    prior = jnp.maximum(old.prior, focus.rms(jnp.where(multiplier == rows.integral, multiplier, 0)))
    # A λ that holds the bound is a unit too, and the only one left once an exact loss has stopped moving.
    prior = jnp.where(
        focus.engaged & ((height < prior) | (course.lasting < c.HELD)), toward(prior, height, c.SLOW), prior
    )
    blind = (loss.telling == 0) & (old.gradients.unit == 0) & (updates >= UNPUSHED)
    guess = brakes.searched(prior, height, course, focus.rms(feedback.bound), focus.rms(new.last - rows.last) > 0)
    prior = jnp.where(blind, guess, prior)
    return new, old._replace(updates=updates, course=course, loss=loss, retreat=retreat, prior=prior)


def scale_of(rows: Row, course: Course, allowed: brakes.Allowance, focus: Focus, equality: bool) -> Array:
    """How far a typical violation may move λ: by its own size, or while the violation lasts, by what is of use."""
    outside = ramp(3 * ratio(focus.mean(abs(rows.level) if equality else rows.level), course.scale))
    least = toward(allowed.unit, allowed.useful / c.SHARE, outside) * jnp.maximum(course.lasting, c.IDLE)
    own = focus.rms(rows.integral)
    return jnp.maximum(least, own / jnp.maximum(2 * course.lasting**2 * ratio(own, allowed.ceiling), 1))


def with_gain(shared: Shared, scale: Array, focus: Focus, steps: Array) -> Shared:
    """The greatest gain that the scale allows, unless the loop has been seen to ring at it."""
    damped = brakes.damped(
        shared.stiffness, shared.course, scale, focus.rows, shared.updates.astype(float) / jnp.maximum(steps, 1)
    )
    # A row shows what a gain has done only at its next visit, so the gain may rise no faster than visits come.
    damped = jnp.maximum(damped, toward(shared.stiffness, damped, 1 / jnp.maximum(steps, 1)))
    stiffness = jnp.where(focus.engaged, damped, shared.stiffness * (1 - c.LONG))
    gain = ratio(jnp.sign(scale), jnp.maximum(stiffness, brakes.least_stiffness(shared.course, scale)))
    return shared._replace(gain=gain, stiffness=stiffness)


def holding_multiplier(
    rows: Row, shared: Shared, chord: Array, allowed: brakes.Allowance, focus: Focus, feedback: Feedback
) -> Array:
    """The λ that would keep a slack v from rising. Values alone can only go by how fast it rises."""
    rising = ramp(c.LEAD * ratio(focus.mean(rows.level - rows.lagged), shared.course.span))
    by_values = c.HOLD * allowed.unit * rising * ramp(feedback.shared.course.coherence)
    by_gradients = jnp.maximum(shared.gradients.opposition, 0) * shared.gradients.unit
    # At a constraint's own minimum, as a KL's at the start, the gradients' ratio is boundless. The chord is not.
    return jnp.where(shared.gradients.unit > 0, jnp.minimum(by_gradients, c.HOLD * chord), by_values)


def control(rows: Row, gain: Array, feedback: Feedback, focus: Focus, scale: Array, hold: Array) -> tuple[Array, Array]:
    """λ and its integral part. What weighs v is from before it was seen, so that skewed noise adds no bias."""
    before: Shared = feedback.shared
    typical = focus.rms(rows.integral)
    share = 1 if feedback.equality else jnp.where(typical > 0, ramp(c.NEWCOMER + ratio(rows.integral, typical)), 1)
    steps = interval(feedback)
    pace = steps.clip(max=c.LONGEST_STEP) * (1 + c.HURRY * before.course.lasting**2) / c.INTEGRAL_TIME
    step = jnp.minimum(before.gain * pace, ratio(scale / 2, focus.rms(rows.last)))
    integral = feedback.clip(rows.integral + share * step * (rows.last + rows.level - rows.lagged))
    ahead = c.LEAD / steps * before.course.smooth * rows.trend
    proportional = share * gain * (toward(rows.level, rows.last, ramp(before.course.coherence)) + ahead)
    if not feedback.equality:  # Up to what the proportional term cancels, so that a slack row's λ stays 0.
        integral = jnp.maximum(integral, jnp.minimum(jnp.where(focus.chosen, share * hold, 0), -proportional))
    return feedback.clip(integral + proportional), integral


def restrain(
    wanted: Array, integral: Array, shared: Shared, allowed: brakes.Allowance, focus: Focus
) -> tuple[Array, Array, Shared]:
    """Scale all rows down together: to the ceiling as far as the violation lasts, and to the retreat's limit."""
    height = jnp.maximum(focus.rms(wanted), focus.rms(integral))
    strain = jnp.maximum(shared.course.lasting**2 * ratio(height, allowed.ceiling), ratio(height, shared.retreat.limit))
    cut = jnp.maximum(strain, 1)
    multiplier = jnp.where(shared.retreat.growth < c.DIVERGENCE, wanted / cut, 0)
    return multiplier, integral / cut, shared._replace(strain=strain)


def auto(*, update_examples: int = 1, max_multiplier: float | None = None) -> Method:
    """The default: the penalty λ·v, with λ set by a PID controller that measures its own scale.

    Under `value_and_grad` and `constrained` it compares the loss's gradient with the constraint's, which tells it
    how large λ has to be, and how large is of any use. Under `penalty` and `observe` it goes by how far the `loss`
    moves. Either way the units of the loss and of the constraint do not matter, nor does an offset in the loss.
    With neither it has to search, and may overshoot.

    The elements of one state share a gain, so they should be in the same units.

    Args:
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
    return Auto(**common_settings(update_examples, max_multiplier))
