"""PID control of the multiplier, at a scale that is measured. docs/mathematics.md explains the rule."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from alx._numerics import plus, ramp, ratio, toward
from alx.methods.protocol import Feedback, Method, Reading, common_settings
from alx.methods.self_tuning import constants as c
from alx.methods.self_tuning import units
from alx.methods.self_tuning.brakes import Damping, Retreat, strain_of
from alx.methods.self_tuning.signals import Course, Focus, Gradients, Loss, Range, Row, within


class Shared(NamedTuple):
    """What `auto` keeps once for a whole state.

    Attributes:
        updates: How many it has made.
        course: How the violations behave.
        loss: How the loss moves.
        gradients: What the readings have shown.
        damping: The gain.
        retreat: The watch for divergence.
        prior: A unit that was not measured: a λ that the user set or that has held the bound, or a guess.
        strain: What the rule wanted λ to be, over what it may be. Above 1, a brake is holding it.
    """

    updates: Array
    course: Course
    loss: Loss
    gradients: Gradients
    damping: Damping
    retreat: Retreat
    prior: Array
    strain: Array


class Auto(Method):
    reads_gradients: ClassVar[bool] = True

    def init(self, multiplier: Array, equality: bool) -> Row:
        return Row(multiplier, *[jnp.zeros_like(multiplier)] * 4)

    def init_shared(self) -> Shared:
        zero, none = jnp.zeros(()), jnp.zeros((), jnp.int32)
        course = Course(Range(zero, zero), *[zero] * (len(Course._fields) - 1))
        loss = Loss(Range(zero, zero), *[zero] * (len(Loss._fields) - 1))
        gradients = Gradients(zero, zero, zero, none - 1)
        return Shared(none, course, loss, gradients, Damping(zero, zero, zero), Retreat(zero, zero, zero), zero, zero)

    def penalty_all(self, multiplier: Array, memory: Row, shared: Shared, violation: Array, equality: bool) -> Array:
        """λ·v. For an equality the proportional term acts on the present v, as in an augmented Lagrangian."""
        if not equality:
            return multiplier * violation
        gain, change = shared.damping.gain, violation - memory.last
        acts = abs(change) < c.LEAP * shared.course.stride
        if self.max_multiplier is not None:
            acts &= abs(multiplier + gain * change) <= self.max_multiplier
        change = jnp.where(acts, change, 0)
        return multiplier * violation + gain * change * change / 2

    def read(self, shared: Shared, reading: Reading) -> Shared:
        return shared._replace(gradients=shared.gradients.add(reading, shared.damping.holds, shared.updates))

    def lacks_readings(self, shared: Shared) -> bool:
        return bool(shared.gradients.read_at < 0)

    def update_all(self, multiplier: Array, memory: Row, feedback: Feedback, seen: Array) -> tuple[Array, Row, Shared]:
        return update(multiplier, memory, feedback, seen)


def update(multiplier: Array, memory: Row, feedback: Feedback, seen: Array) -> tuple[Array, Row, Shared]:
    """Listen, find how great λ may be, set the gain, control, and brake. The rows are all in one unit."""
    focus = Focus.on(seen, feedback.equality | (multiplier > 0) | (feedback.violation > 0), feedback.violation)
    if not feedback.equality:
        focus = focus.led_by(memory.integral, feedback.shared.course.signal)
    # From one of a row's observations to the next: 1 step, unless it is indexed or at times absent.
    steps = jnp.maximum(ratio(feedback.steps.astype(float), feedback.observations.astype(float)), 1)
    rows, shared = listen(multiplier, memory, feedback, focus, steps)
    course, age = shared.course, shared.updates.astype(float)

    rise = focus.mean(rows.level - rows.lagged)
    allowed = units.allowance(course, shared.loss, shared.gradients, shared.prior, focus, rise)
    level = focus.mean(abs(rows.level) if feedback.equality else rows.level)
    reach = jnp.maximum(focus.rms(rows.integral), least_reach(course, allowed, level))
    damping = shared.damping.add(course, reach, focus.engaged, jnp.maximum(focus.mean(steps), 1), age)
    shared = shared._replace(damping=damping)

    wanted, integral = control(rows, shared, allowed.holding, level, feedback, focus, steps)

    # The noise in λ must not count against its ceiling: each peak would cut the integral.
    steady = toward(feedback.clip(integral + damping.gain * rows.level), wanted, course.smooth)
    strain = strain_of(jnp.maximum(focus.rms(steady), focus.rms(integral)), allowed.ceiling, course, shared.retreat)
    cut = jnp.maximum(strain, 1)  # All rows together, so that they keep their proportions.
    moved = jnp.where(shared.retreat.growth < c.DIVERGENCE, wanted / cut, 0)
    return moved, rows._replace(integral=integral / cut), shared._replace(strain=strain)


def listen(multiplier: Array, rows: Row, feedback: Feedback, focus: Focus, steps: Array) -> tuple[Row, Shared]:
    """Take the violations and the loss into the running statistics, with outliers cut down to size."""
    old: Shared = feedback.shared
    updates, visits = plus(old.updates, 1), feedback.updates.astype(float) + 1
    age, height = updates.astype(float), focus.rms(multiplier)
    first = {
        name: jnp.where(visits == 1, feedback.violation, getattr(rows, name)) for name in ("last", "level", "lagged")
    }
    rows, outlier = rows._replace(**first), jnp.where(old.retreat.limit > 0, c.WARY, c.OUTLIER)
    stands_for = steps.clip(max=c.LONGEST_STEP)
    rate = stands_for * c.FAST / (1 - c.FAST + stands_for * c.FAST)  # For the same lag, in steps.
    new = rows.add(within(feedback.violation, outlier * old.course.span), jnp.maximum(rate, 1 / visits))
    # A row with no λ is in focus only for being outside just now. That is no swing from its past.
    is_new = (multiplier == 0) & (new.last > 0) & (not feedback.equality)
    past = jnp.where(is_new, jnp.maximum(rows.lagged, 0), rows.lagged)
    course, loss = old.course.add(rows, new, past, focus, age), old.loss.add(feedback.loss, outlier, age)
    # Outliers that recur widen the span until they fit. But a span that an old one left would hold the chord down.
    is_stale = (old.strain > 1) & (old.gradients.unit == 0)
    course = course._replace(span=within(course.span, jnp.where(is_stale, 3 * c.OUTLIER * course.size, 0)))
    against = focus.mean(ratio(multiplier, height) * feedback.violation)
    retreat = old.retreat.add(against, old.course.span, height, focus.engaged, age)

    # A λ that the user has set is its integral and nothing more.
    prior = jnp.maximum(old.prior, focus.rms(jnp.where(multiplier == rows.integral, multiplier, 0)))
    unmet = jnp.where(feedback.equality | (focus.mean(new.level) > 0), course.lasting, 0)
    prior = units.learnt(prior, height, old.damping.holds, unmet, focus)
    guess = units.searched(prior, height, course, focus, new, feedback.bound, age)
    prior = jnp.where((loss.telling == 0) & (old.gradients.unit == 0) & (age >= c.UNPUSHED), guess, prior)
    return new, old._replace(updates=updates, course=course, loss=loss, retreat=retreat, prior=prior)


def least_reach(course: Course, allowed: units.Allowance, level: Array) -> Array:
    """How far a typical violation may move a λ that is still small: while the violation lasts, by what is of use."""
    # Inside the bound, neither noise nor a small swing must switch λ on. It would hold v inside for good.
    inside = allowed.unit * course.lasting * course.signal**2 * course.far
    outside = allowed.useful / c.SHARE * jnp.maximum(course.lasting, course.agreement * course.signal)
    return c.IDLE * allowed.unit + toward(inside, outside, ramp(ratio(level, c.OUTSIDE * course.scale)))


def control(
    rows: Row, shared: Shared, holding: Array, level: Array, feedback: Feedback, focus: Focus, steps: Array
) -> tuple[Array, Array]:
    """λ and its integral part. What weighs v is from before it was seen, so that skewed noise adds no bias."""
    before: Shared = feedback.shared
    # A network that is still learning brings a noisy v down by itself, and a hurried λ would overshoot.
    haste = jnp.maximum(before.course.smooth, jnp.where(level < 0, 1 - before.course.far, 0))
    hurry = c.HURRY * haste * before.course.lasting**2
    pace = steps.clip(max=c.LONGEST_STEP) * (1 + hurry / steps) / c.INTEGRAL_TIME
    step, gain = before.damping.gain * pace * rows.last, shared.damping.gain
    if feedback.equality:  # The penalty brings this up to the present v, so there is no lag to lead.
        return feedback.clip(rows.integral + step + gain * rows.last), feedback.clip(rows.integral + step)
    typical, signal = focus.rms(rows.integral), before.course.signal
    share = jnp.where(typical > 0, ramp(c.NEWCOMER + ratio(rows.integral, typical)), 1)
    lead = toward(c.ROUGH_LEAD, c.LEAD, shared.course.smooth) / steps
    lead = jnp.minimum(lead, c.FORESIGHT * ratio(shared.course.size, shared.course.stride))
    trend = rows.trend.clip(-c.LEAP * before.course.stride, c.LEAP * before.course.stride)  # A leap is no trend.
    # A row that is seldom seen is pushed on long after its v, when that is little more than noise in its λ.
    proportional = share * gain / steps**0.5 * toward(rows.level, rows.last + lead * trend, signal)
    # A slack row waits at the holding λ, up to what the proportional term cancels, so that its own λ stays 0.
    waiting = jnp.minimum(jnp.where(focus.chosen, share * holding, 0), -proportional)
    integral = jnp.maximum(feedback.clip(rows.integral + share * step), waiting)
    return feedback.clip(integral + proportional), integral


def auto(*, update_examples: int = 1, max_multiplier: float | None = None) -> Method:
    """The default: the penalty λ·v, with λ set by a PID controller that measures its own scale.

    Under `value_and_grad` and `constrained` it compares the loss's gradient with the constraint's, which tells it
    how large λ has to be, and how large is of any use. Under `penalty` and `observe` it goes by how far the `loss`
    moves. Either way the units of the loss and of the constraint do not matter, nor does an offset in the loss.
    With neither it has to search, and may overshoot.

    For an equality the penalty also has a quadratic term, as in an augmented Lagrangian. The elements of one state
    share a gain. Their bounds show whether their units differ; where the bounds are 0, the units must be alike.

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
