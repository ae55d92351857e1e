"""The default rule: an augmented Lagrangian whose coefficient is measured, and normalised as in AdaGrad."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from alx import _checks
from alx._arrays import greatest, plus, ratio, running_rms, toward
from alx.methods.protocol import Feedback, Method, Reading, common_settings

# The controller. Times are in updates, and the other constants have no units, except for FIRST_GUESS.
PROPORTIONAL_GAIN = 1.8  # The most that the proportional term adds to λ, in multiplier scales.
INTEGRAL_TIME = 40  # Several times the lag of momentum 0.9, below which the loop would be unstable.
STALL_SPEEDUP = 7  # How much faster the integral runs while a large error lasts and v hardly moves.
ACCUMULATION = 0.2  # The share of each squared error that is added to the normaliser.
OWN_SHARE = 0.7  # The part of that error that is the row's own. The rest is the mean over the active rows.
FORGETTING = 0.25  # The share of the sum that is dropped at each update while the error persists.
AGEING = 0.7  # With no error the sum grows as this power of the time, which takes ρ away from the edge of stability.
NEGLIGIBLE = 1e-4  # An error below this many normalisers may be rounding, and does not count as persistent.
OUTLIER = 6  # What is this many times the usual size is clipped, or for a whole row is taken to be in other units.
DIVERGENCE = 1.2  # The run diverges if a violation that was already an outlier grows by this factor.
BACK_OFF = 0.5  # The factor on λ and on its scale at each update while it does.
SHORT_WINDOW = 14  # The first span of the means that give the persistence, and the length of a hurried approach.
LONG_WINDOW = 500  # The span of the means that give the units of the loss and of the violation.

# The multiplier scale, and the ceiling on λ.
CEILING = 4.5  # In multiplier scales, when the gradients of the loss and of the constraint are unrelated.
VANISHING = 10  # A constraint whose gradient has shrunk by more than this is near its minimum, where λ cannot help.
SECANT_FLOOR = 0.07  # The least multiplier scale, in secant slopes. At the loss's minimum the gradients' ratio is 0.
SECANT_CEILING = 40  # With no gradients, the most that λ·|v| may be, in standard deviations of the loss.
STALL_CEILING = 500  # It is this many times higher in a stall, as a loss that starts at its minimum moves only as λ².
FIRST_GUESS = 3e-6  # With no loss either, λ·|v| starts at about this. Its ceiling is that for a deviation of 1.

# The approach to a bound that starts out broken.
LONGEST_APPROACH = 850  # A network needs time to learn its task before a bound such as sparsity is enforced.
APPROACH_PACE = 0.25  # The approach also advances by this share of each rise in v, so it is short if v is noisy.
APPROACH_GAIN = 0.28  # The factor on the gain while v keeps up with the reference.
STREAK = 6  # The loss has stopped falling if this many losses come in rising order. Noise does so 1 time in 720.
AUTOMATIC = -1.0  # Stands for approach_steps=None, so that all settings give the same pytree.


class Row(NamedTuple):
    """What `auto` keeps for each multiplier, which is called a row here. Its docstring defines the symbols."""

    first_violation: Array  # Where the reference starts, or 0 for a row with no approach.
    last_violation: Array  # v′, the violation at the row's last update.
    violation_rms: Array  # V, the RMS of the violation.
    normaliser: Array  # S, the root of a sum of squared errors, as in AdaGrad.
    mean_error: Array  # The recent mean of the normalised error z.
    mean_square_error: Array  # The recent mean of z².
    authority: Array  # R, the most that the proportional term may add to λ.


class Shared(NamedTuple):
    """What `auto` keeps once for a whole state."""

    updates: Array  # How many there have been.
    approach_left: Array  # The share of the approach that remains, from 1 to 0.
    unit: Array  # V̄, the violation's scale: the RMS of V over the active rows, weighted by their multipliers.
    gradient_scale: Array  # The gradients' ratio times V̄. Unlike the ratio, it holds whichever rows were read.
    opposition: Array  # o, from 1 if the loss and the constraint pull opposite ways, to −1 if they agree.
    steepest_slope: Array  # The greatest size of the constraint's gradient, or 0 if no gradient has been read.
    last_loss: Array  # The loss at the last update.
    loss_above_mean: Array  # `last_loss` less the mean loss. Unlike the mean, it is precise under a large offset.
    loss_deviation: Array  # The standard deviation of the loss.
    loss_streak: Array  # The number of losses in a row of which none was below the one before.


class Auto(Method):
    """The rule that `auto` returns."""

    gain: Array
    approach_steps: Array
    reads_gradients: ClassVar[bool] = True

    def init(self, multiplier: Array, equality: bool) -> Row:
        return Row._make(jnp.zeros_like(multiplier) for _ in Row._fields)

    def init_shared(self) -> Shared:
        shared, count = Shared._make(jnp.zeros(()) for _ in Shared._fields), jnp.zeros((), jnp.int32)
        return shared._replace(updates=count, approach_left=jnp.ones(()), loss_streak=count)

    def penalty_all(self, multiplier: Array, memory: Row, shared: Shared, violation: Array, equality: bool) -> Array:
        error = lax.stop_gradient(violation) - reference(memory, shared)
        weight = multiplier + memory.authority * _normalised(error, memory)
        cap = jnp.inf if self.max_multiplier is None else self.max_multiplier
        return jnp.clip(weight, -cap if equality else 0, cap) * violation

    def read(self, shared: Shared, reading: Reading) -> Shared:
        steepest = jnp.maximum(shared.steepest_slope, _clipped(reading.slope, shared.steepest_slope))
        scale = reading.ratio * shared.unit * jnp.minimum(VANISHING * ratio(reading.slope, steepest), 1)
        # One batch's reading is noisy, so it is averaged with the last. It is ignored if a gradient or V̄ is still 0.
        rate = jnp.where(scale > 0, jnp.where(shared.steepest_slope > 0, 1 / 2, 1), 0)
        return shared._replace(
            gradient_scale=shared.gradient_scale ** (1 - rate) * scale**rate,
            opposition=toward(shared.opposition, reading.opposition, rate),
            steepest_slope=jnp.where(scale > 0, steepest, shared.steepest_slope),
        )

    def update_all(self, multiplier: Array, memory: Row, feedback: Feedback, seen: Array) -> tuple[Array, Row, Shared]:
        v, visits = feedback.violation, plus(feedback.updates, 1).astype(float)
        active = seen & (feedback.equality | (multiplier > 0) | (v > 0))
        active |= greatest(v, seen)  # With no active row, the one nearest its bound gives the statistics.

        # Measure the sizes of the violation and of the loss.
        rows = self._started(memory, multiplier, feedback)
        diverges = _diverges(rows, feedback, active)
        rows = rows._replace(violation_rms=running_rms(rows.violation_rms, v, 1 / jnp.minimum(visits, LONG_WINDOW)))
        # V̄ may not fall at once, or one batch of rows that are barely broken would inflate U.
        unit = jnp.maximum(_weighted_rms(rows.violation_rms, multiplier, active), feedback.shared.unit / OUTLIER)
        shared = _with_loss(feedback.shared, feedback.loss)._replace(unit=unit)
        units = _row_units(rows, unit, feedback.bound)

        # Judge the error. A row with no multiplier is not in error while it is inside its bound.
        r = reference(rows, shared)
        error = _clipped(v - r, rows.normaliser)
        unmet = error if feedback.equality else jnp.where(multiplier > 0, error, jnp.maximum(error, 0))
        unmet_rms, reference_rms = _rms(unmet / units, active), _rms(r / units, active)
        gain = self.gain * APPROACH_GAIN ** ratio(reference_rms, jnp.hypot(reference_rms, unmet_rms))
        rows, persistence = _with_error(rows, unmet, visits)
        # If v has not moved at all, as under a learning rate of 0, that says nothing about the size of λ.
        stall = jnp.where(v == rows.last_violation, 0, persistence * ratio(abs(v), rows.violation_rms).clip(max=1))

        # Move λ, but not past its ceiling. That is raised if the error is noise, as clipping peaks would bias λ down.
        speed = _speed(shared, error, v - rows.last_violation, persistence, stall)
        moved = feedback.clip(multiplier + speed * _integral_step(rows, error, r))
        limit = gain * ceiling(shared, active, _weighted_rms(v, multiplier, active), _rms(stall, active))
        size, wanted = _rms(multiplier, active), _rms(moved, active)
        allowed = jnp.where(diverges, BACK_OFF * size, jnp.fmax(limit / _rms(jnp.sqrt(persistence), active), size))
        moved *= jnp.where(wanted > allowed, ratio(allowed, wanted), 1)

        # Set the next coefficient, and advance the approach.
        back_off = jnp.where(diverges, BACK_OFF, 1)
        scale = back_off * _scale(shared, active, _rms(feedback.bound / units, active))
        pooled = jnp.maximum(scale, _rms(moved * ratio(rows.violation_rms, unit), active))
        authority = jnp.maximum(pooled / units, abs(moved))
        left = jnp.maximum(shared.approach_left - self._pace(rows, shared, v, units, active), 0)
        rows = _with_normaliser(rows, unmet, unmet_rms * units, persistence, visits)
        rows = rows._replace(last_violation=v, authority=PROPORTIONAL_GAIN * gain * authority)
        return moved, rows, shared._replace(approach_left=left, gradient_scale=back_off * shared.gradient_scale)

    def _started(self, rows: Row, multiplier: Array, feedback: Feedback) -> Row:
        """Start each new row's reference at its violation. By default, a λ that the user has given acts at once."""
        v, is_new = feedback.violation, feedback.updates == 0
        approaches = ((v > 0) | feedback.equality) & ((multiplier == 0) | (self.approach_steps != AUTOMATIC))
        return rows._replace(
            first_violation=jnp.where(is_new & approaches, v, rows.first_violation),
            last_violation=jnp.where(is_new, v, rows.last_violation),
        )

    def _pace(self, rows: Row, shared: Shared, v: Array, units: Array, active: Array) -> Array:
        """The share of the approach that this update covers. A loss that stopped falling leaves nothing to wait for."""
        rise = jnp.maximum(jnp.sign(rows.first_violation) * (v - rows.last_violation), 0)
        pace = APPROACH_PACE * ratio(_rms(rise / units, active), _rms(rows.first_violation / units, active))
        pace += jnp.where((shared.loss_streak >= STREAK) & (shared.loss_above_mean >= 0), 1 / SHORT_WINDOW, 0)
        given = 1 / jnp.maximum(self.approach_steps, 1)
        return jnp.where(self.approach_steps == AUTOMATIC, 1 / LONGEST_APPROACH + pace, given)


def reference(rows: Row, shared: Shared) -> Array:
    """r, the violation that each row is held to for now. It is 0 once the approach is over."""
    return rows.first_violation * shared.approach_left**2


def _with_loss(shared: Shared, loss: Array) -> Shared:
    """Count an update, and add its loss to the statistics. A fall within rounding error does not end a streak."""
    updates, change = plus(shared.updates, 1), jnp.where(shared.loss_streak == 0, 0, loss - shared.last_loss)
    rate, above_mean = 1 / jnp.minimum(updates, LONG_WINDOW).astype(float), shared.loss_above_mean + change
    deviation = _clipped(above_mean, shared.loss_deviation)
    return shared._replace(
        updates=updates,
        last_loss=loss,
        loss_above_mean=above_mean - rate * deviation,
        loss_deviation=running_rms(shared.loss_deviation, jnp.sqrt(1 - rate) * deviation, rate),
        loss_streak=jnp.where(-change > OUTLIER * jnp.spacing(abs(loss)), 1, plus(shared.loss_streak, 1)),
    )


def _row_units(rows: Row, unit: Array, bound: Array) -> Array:
    """Each row's scale over V̄. It is below 1 only if the bound is small, since V is small whenever v starts at 0."""
    least = jnp.where(bound == 0, 1, jnp.minimum(OUTLIER * ratio(abs(bound), unit), 1))
    return jnp.where(unit > 0, jnp.maximum(ratio(rows.violation_rms, unit) / OUTLIER, least), 1)


def _with_error(rows: Row, error: Array, visits: Array) -> tuple[Row, Array]:
    """Add z to its means, whose span grows as the root of the time, and give the persistence P."""
    z, rate = _normalised(error, rows), 1 / jnp.minimum(visits, jnp.sqrt(SHORT_WINDOW * (SHORT_WINDOW + visits)))
    mean, mean_square = toward(rows.mean_error, z, rate), toward(rows.mean_square_error, z**2, rate)
    persistence = jnp.minimum(mean**2 / (mean_square + NEGLIGIBLE**2), 1)
    return rows._replace(mean_error=mean, mean_square_error=mean_square), persistence


def _with_normaliser(rows: Row, error: Array, pooled_error: Array, persistence: Array, visits: Array) -> Row:
    """The next S. `hypot` adds the squares without overflow."""
    kept = jnp.sqrt(1 - FORGETTING * persistence**2) * rows.normaliser
    added = jnp.sqrt(ACCUMULATION) * jnp.hypot(jnp.sqrt(OWN_SHARE) * error, jnp.sqrt(1 - OWN_SHARE) * pooled_error)
    return rows._replace(normaliser=jnp.hypot(kept, jnp.maximum(added, jnp.sqrt(AGEING / visits) * rows.normaliser)))


def _integral_step(rows: Row, error: Array, r: Array) -> Array:
    """ρ′·e / T. A coefficient that depended on this error would be biased by skewed noise."""
    last_divisor = jnp.hypot(rows.normaliser, rows.last_violation - r)
    return rows.authority * ratio(error, last_divisor).clip(-OUTLIER, OUTLIER) / INTEGRAL_TIME


def _speed(shared: Shared, error: Array, change: Array, persistence: Array, stall: Array) -> Array:
    """The factor on that step. With no readings, a steady v is taken to mean that the optimizer has converged."""
    slowness = ratio(abs(error), abs(error) + INTEGRAL_TIME * abs(change))
    caught_up = jnp.where(shared.steepest_slope > 0, jnp.maximum(shared.opposition, 0) ** 2, slowness)
    is_informed = (shared.steepest_slope > 0) | (shared.loss_deviation > 0)
    stationarity = jnp.where(is_informed, jnp.maximum(caught_up, (1 - jnp.sqrt(persistence)) ** 2), 0)
    return (1 + stationarity) * (1 + STALL_SPEEDUP * stall * slowness**2)


def _scale(shared: Shared, active: Array, bound_rms: Array | float = 0.0) -> Array:
    """U: from the gradients if they have been read, or else from the loss, or from a guess if that does not move."""
    secant = ratio(shared.loss_deviation, shared.unit * active.sum(dtype=float))
    by_gradients = jnp.maximum(ratio(shared.gradient_scale, shared.unit), SECANT_FLOOR * secant)
    # Guess only once the loss has stopped falling. Divide by at least the bound, as V̄ is tiny if v starts near 0.
    guess = ratio(jnp.where(shared.loss_streak >= STREAK, FIRST_GUESS, 0), jnp.maximum(shared.unit, bound_rms))
    return jnp.where(shared.steepest_slope > 0, by_gradients, jnp.where(secant > 0, secant, guess))


def ceiling(shared: Shared, active: Array, violation: Array | float = 1.0, stall: Array | float = 0.0) -> Array:
    """C. The sizes of the violation and of the stall matter only if no gradient has been read."""
    # The floor lets λ grow from a first guess so small that the loss has hardly noticed it.
    deviation = jnp.maximum(ratio(shared.loss_deviation, active.sum(dtype=float)), FIRST_GUESS)
    by_values = SECANT_CEILING * STALL_CEILING**stall * jnp.where(shared.loss_deviation > 0, deviation, 1) / violation
    return jnp.where(shared.steepest_slope > 0, CEILING ** (1 + shared.opposition) * _scale(shared, active), by_values)


def _diverges(rows: Row, feedback: Feedback, active: Array) -> Array:
    """Whether v grows geometrically, as it does when too large a λ makes SGD unstable."""
    sides = (v if feedback.equality else jnp.maximum(v, 0) for v in (rows.last_violation, feedback.violation))
    before, now = (_rms(ratio(v, rows.violation_rms), active) for v in sides)
    # v′ / V is at most √t, so early in a run an outlier is a v′ that makes up half of V².
    is_outlier = before**2 > jnp.minimum(OUTLIER**2, plus(feedback.shared.updates, 1).astype(float) / 2)
    return is_outlier & (now > DIVERGENCE * before)


def _normalised(error: Array, rows: Row) -> Array:
    """z, which is between −1 and 1."""
    return ratio(error, jnp.hypot(rows.normaliser, error))


def _clipped(x: Array, usual: Array) -> Array:
    """`x` within OUTLIER times its usual size, once that is known."""
    return jnp.where(usual > 0, jnp.clip(x, -OUTLIER * usual, OUTLIER * usual), x)


def _rms(x: Array, among: Array) -> Array:
    """The root mean square of the marked elements. They are scaled first, as their squares could overflow."""
    x = jnp.where(among, abs(x), 0)
    largest = x.max()
    if x.size == 1:  # The result is the same, but there is less to compile.
        return largest
    return largest * jnp.sqrt(ratio(jnp.sum(ratio(x, largest) ** 2), among.sum(dtype=x.dtype)))


def _weighted_rms(x: Array, multiplier: Array, among: Array) -> Array:
    """`_rms`, with each element weighted by its multiplier unless all of those are 0."""
    size = _rms(multiplier, among)
    return _rms(x * jnp.where(size > 0, ratio(multiplier, size), 1), among)


def auto(
    gain: float = 1.0, approach_steps: int | None = None, update_examples: int = 1, max_multiplier: float | None = None
) -> Method:
    """The default: an augmented Lagrangian that measures its own coefficient, so that it needs no tuning.

    v is a row's violation, v′ its last one, V its RMS over 500 updates, and t counts the updates. [x]₊ is max(x, 0), or
    x for an equality. rms is over the active rows: equalities, and those with λ > 0 or v > 0. Each step weighs ∇v by w,
    and each update then sets each row's λ, S and R. docs/auto.md derives the rule::

        e = v − r                                   the error from the reference r
        w = [λ + ρ·e]₊, with ρ = R / √(S² + e²)     no gradient flows through w
        λ ← [λ + (1 + σ)·(1 + 7·s·a²)·ρ′·e / 40]₊   ρ′ is ρ at v′; rms(λ) does not grow past k·C / rms(√P)
        S² ← (1 − 0.25·P²)·S² + 0.2·ē²              AdaGrad's sum; the last term is at least 0.7·S²/t
        R ← 1.8·k·max(U, rms(λ), |λ|)               the most that ρ·e may add to λ

        ē² = 0.7·e² + 0.3·rms(e)²                   the row's error, mixed with the others'
        P = (mean z)² / mean z²                     the persistence of z = e / √(S² + e²), from 0 to 1
        s = P·min(|v| / V, 1)                       the stall
        a = |e| / (|e| + 40·|v − v′|)               the slowness, near 1 if v moves too slowly to close the error
        σ = max(c, (1 − √P)²)                       the stationarity, near 1 if the optimizer has caught up with λ
        k = gain·0.28^q                             q = rms(r) / √(rms(r)² + rms(e)²) is 0 after the approach

    In an update, e is clipped to ±6·S, and for S, P and q a row with λ = 0 counts only the positive part of its e.

    Under `value_and_grad` and `constrained`, the multiplier scale U is a running geometric mean of the ratio that
    `read_gradients` gives, o is its opposition, c = max(o, 0)², and the ceiling is C = 4.5^(1 + o)·U. Under `penalty`
    and `observe`, U is the secant slope std(loss) / V per active row, c = a, and C = 40·500^s·U·V / |v|. Either way the
    units of the loss and of the constraint do not matter. With no loss given, σ = 0, and λ grows from a small guess, so
    it may overshoot. What the rows share is converted to each row's unit. The reference r falls from the first
    violation to 0 as the square of the time left in the approach. λ is halved while the run diverges.

    Args:
        gain: How hard the rule pushes. It has no units. Try 3 if a bound is not met in time, and 0.3 if the loss
            suffers. It may be traced.
        approach_steps: The number of updates over which a bound that starts out broken is tightened. It may be
            traced. None chooses up to 850, and fewer if v is noisy or the loss has stopped falling, and 0
            if λ does not start at 0.
        update_examples: Examples per window. The rule does best when it updates at every step of the optimizer.
        max_multiplier: A cap on |λ| and on |w|.

    References:
        Bertsekas, 1982. Constrained optimization and Lagrange multiplier methods.

        Duchi, Hazan and Singer, 2011. Adaptive subgradient methods for online learning and stochastic optimization.

        Zhu and Gupta, 2017. To prune, or not to prune: exploring the efficacy of pruning for model compression.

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
        steps = _checks.finite("approach_steps", AUTOMATIC)
    else:
        steps = _checks.setting("approach_steps", approach_steps, at_least=0)
    return Auto(_checks.setting("gain", gain, above=0), steps, **common_settings(update_examples, max_multiplier))
