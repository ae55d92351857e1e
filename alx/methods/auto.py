"""The default rule: an augmented Lagrangian whose coefficient is measured, and normalised as in AdaGrad."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from alx import _checks
from alx._numerics import greatest, plus, ratio, running_rms, toward
from alx.methods.protocol import Feedback, Method, Reading, common_settings

# The controller. Times are in updates, and the other constants have no units, except for SEARCH_RANGE.
PROPORTIONAL_GAIN = 1.8  # The most that the proportional term adds to λ, in multiplier scales.
INTEGRAL_TIME = 55  # Several times the lag of momentum 0.9, below which the loop would be unstable.
STALL_SPEEDUP = 4  # How much faster the integral runs while a violation persists and does not shrink.
ACCUMULATION = 0.3  # The share of each squared error that is added to the normaliser.
FORGETTING = 0.18  # The share of that sum that is dropped at each update while the error persists.
NEGLIGIBLE = 1e-3  # An error below this many normalisers has converged, and does not count as persistent.
OUTLIER = 5  # A sample is clipped to this many times the usual size.
BACK_OFF = 0.5  # The factor on λ and on its scale at each update while the run diverges.
SHORT_WINDOW = 20  # The first span of the means that give the persistence. It grows as the root of the time.
LONG_WINDOW = 500  # The span of the means that give the units of the loss and of the violation.

# The multiplier scale, and the ceiling on λ in multiples of it.
CEILING = 3  # When the gradients of the loss and of the constraint are unrelated.
CEILING_BASE = 7  # It is this many times higher when they are opposed, and lower when they agree.
VANISHING = 15  # A constraint whose gradient has shrunk by more than this is near its minimum, where λ cannot help.
SECANT_CEILING = 20  # With no gradients, the ceiling.
STALL_CEILING = 300  # With no gradients, it is this many times higher in a stall, where a secant slope says little.
SEARCH_RANGE = 1e3  # With no loss either, the penalty λ·v starts at the inverse of this, and its ceiling is this.
UNLIKE_UNITS = 20  # A row whose bound and violations are this many times smaller than another's has its own unit.

# The approach to a bound that starts out broken.
LONGEST_APPROACH = 1000  # A network needs time to learn its task before a bound such as sparsity is enforced.
SHORTEST_APPROACH = 5  # For a loss that has stopped falling, which leaves nothing to wait for.
STREAK = 6  # It has stopped if it does not fall for this many updates in a row. Noise does so 1 time in 5,040.
APPROACH_PACE = 0.3  # The approach also advances by this share of each change in v, so it is short if v moves easily.
CATCH_UP = 0.2  # The rate at which the reference follows a violation that is ahead of it.
APPROACH_GAIN = 0.3  # The factor on the gain while v keeps up with the reference.

AUTOMATIC = -1.0  # Stands for approach_steps=None, so that all settings give the same pytree.


class Row(NamedTuple):
    """What `auto` keeps for each multiplier.

    Attributes:
        first_violation: Where the reference starts, or 0 for a row with no approach.
        last_violation: v at the row's last update.
        mean_error: The recent mean of the normalised error z.
        magnitude: The greatest |bound| or |v| so far, which shows the row's unit. 0 if the bound is 0.
    """

    first_violation: Array
    last_violation: Array
    mean_error: Array
    magnitude: Array


class Shared(NamedTuple):
    """What `auto` keeps once for a whole state. The symbols are those of `auto`'s docstring.

    Attributes:
        updates: t, the number of updates.
        approach_left: The share of the approach that remains, from 1 to 0.
        authority: R, the most that the proportional term may add to λ.
        normaliser: S.
        mean_square_error: The recent mean of rms(z)².
        gradient_ratio: The size of the loss's gradient over the constraint's, or with no readings |Δloss / Δv|.
        opposition: o, from 1 if the loss and the constraint pull opposite ways, to −1 if they agree.
        steepest_slope: The greatest size of the constraint's gradient, or 0 if no gradient has been read.
        violation_rms: The RMS of v over the long window.
        loss_deviation: The standard deviation of the loss over the long window.
        last_loss: The loss at the last update.
        loss_above_mean: `last_loss` less the mean loss. Unlike the mean, it keeps its precision under a large offset.
        loss_streak: The number of losses in a row of which none was below the one before. 0 before the first.
    """

    updates: Array
    approach_left: Array
    authority: Array
    normaliser: Array
    mean_square_error: Array
    gradient_ratio: Array
    opposition: Array
    steepest_slope: Array
    violation_rms: Array
    loss_deviation: Array
    last_loss: Array
    loss_above_mean: Array
    loss_streak: Array


class Auto(Method):
    """The rule that `auto` returns. Inside it, each row's v is divided by its unit, and its λ multiplied by that."""

    gain: Array
    approach_steps: Array
    reads_gradients: ClassVar[bool] = True

    def init(self, multiplier: Array, equality: bool) -> Row:
        return Row._make(jnp.zeros_like(multiplier) for _ in Row._fields)

    def init_shared(self) -> Shared:
        shared, count = Shared._make(jnp.zeros(()) for _ in Shared._fields), jnp.zeros((), jnp.int32)
        return shared._replace(updates=count, approach_left=jnp.ones(()), loss_streak=count)

    def row_units(self, memory: Row) -> Array | float:
        if memory.magnitude.size == 1:
            return 1.0
        share = ratio(memory.magnitude, memory.magnitude.max())
        return jnp.where((share > 0) & (share < 1 / UNLIKE_UNITS), share, 1)

    def penalty_all(self, multiplier: Array, memory: Row, shared: Shared, violation: Array, equality: bool) -> Array:
        unit, v = self.row_units(memory), lax.stop_gradient(violation)
        error = (v - reference(memory, shared)) / unit
        error_rms = _rms(error, jnp.isfinite(v) & (equality | (multiplier > 0) | (v > 0)))
        weight = multiplier + shared.authority / unit * ratio(error, jnp.hypot(shared.normaliser, error_rms))
        cap = jnp.inf if self.max_multiplier is None else self.max_multiplier
        return jnp.clip(weight, -cap if equality else 0, cap) * violation

    def read(self, shared: Shared, reading: Reading) -> Shared:
        steepest = jnp.maximum(shared.steepest_slope, reading.slope)
        new = reading.ratio * jnp.minimum(VANISHING * ratio(reading.slope, steepest), 1)
        # One batch's reading is noisy, so it is averaged with the last. A ratio of 0 means that there was no gradient.
        rate = jnp.where(new > 0, jnp.where(shared.steepest_slope > 0, 1 / 2, 1), 0)
        return _with_ratio(shared, new, reading.opposition, rate)._replace(steepest_slope=steepest)

    def update_all(self, multiplier: Array, memory: Row, feedback: Feedback, seen: Array) -> tuple[Array, Row, Shared]:
        old: Shared = feedback.shared
        memory, v, equality = self._with_violation(memory, multiplier, feedback), feedback.violation, feedback.equality
        active = seen & (equality | (multiplier > 0) | (v > 0))
        active = active | greatest(v, seen)  # With no active row, the one nearest its bound gives the statistics.
        unit, r = self.row_units(memory), reference(memory, old)
        error, change = _clipped((v - r) / unit, old.normaliser), (v - memory.last_violation) / unit
        multiplier_rms = _rms(multiplier * unit, active)
        movement, first = _rms(change, active), _rms(memory.first_violation / unit, active)
        direction = jnp.where(
            multiplier_rms > 0, ratio(multiplier * unit, multiplier_rms), jnp.sign(v) if equality else 1
        )
        along_direction = jnp.sum(direction * change, where=active)
        shared, loss_jumps = _with_values(old, feedback.loss, _rms(v / unit, active), along_direction)

        # A row with no multiplier is not in error while it is inside its bound.
        unmet = error if equality else jnp.where(multiplier > 0, error, jnp.maximum(error, 0))
        error_rms = _rms(unmet, active)
        normalised = ratio(unmet, jnp.hypot(old.normaliser, error_rms))
        mean_error, mean_square = _error_means(memory, shared, normalised, plus(feedback.updates, 1), active)
        persistence = jnp.minimum(_rms(mean_error, active) ** 2 / (mean_square + NEGLIGIBLE**2), 1)
        # If v has not moved at all, as under a learning rate of 0, that says nothing about the size of λ.
        stall = jnp.where(movement > 0, persistence * jnp.minimum(ratio(error_rms, shared.violation_rms), 1) ** 2, 0)
        reference_rms = first * old.approach_left**2
        gain = self.gain * APPROACH_GAIN ** ratio(reference_rms, jnp.hypot(reference_rms, error_rms))
        rows, bound = active.sum(dtype=v.dtype), _rms(feedback.bound / unit, active)
        scale, ceiling = scale_and_ceiling(shared, rows, bound, stall)

        # The integral uses the coefficient of the last update. One that depended on this error would be biased by skew.
        last_divisor = jnp.hypot(old.normaliser, _rms((memory.last_violation - r) / unit, active))
        step = old.authority * ratio(error, last_divisor).clip(-OUTLIER, OUTLIER) / unit
        moved = feedback.clip(multiplier + (1 + STALL_SPEEDUP * stall) / INTEGRAL_TIME * step)

        # Anti-windup. The ceiling gives way to an error that does not persist, as cutting its peaks would bias λ.
        wanted, root = _rms(moved * unit, active), jnp.sqrt(persistence)
        allowed = jnp.where(
            wanted * root > gain * ceiling, jnp.maximum(ratio(gain * ceiling, root), multiplier_rms), wanted
        )
        # Under SGD, too large a λ makes the step unstable. The loss and the error then both grow geometrically.
        back_off = jnp.where(loss_jumps & (error_rms > old.normaliser), BACK_OFF, 1)
        allowed = jnp.minimum(wanted, jnp.where(back_off < 1, back_off * multiplier_rms, allowed))

        pace = 1 / LONGEST_APPROACH + APPROACH_PACE * ratio(movement, first)
        pace += jnp.where(shared.loss_streak > STREAK, 1 / SHORTEST_APPROACH, 0)
        pace = jnp.where(self.approach_steps == AUTOMATIC, pace, 1 / jnp.maximum(self.approach_steps, 1))
        kept = jnp.sqrt(1 - FORGETTING * persistence**2) * old.normaliser
        shared = shared._replace(
            approach_left=jnp.maximum(old.approach_left - pace, 0),
            authority=PROPORTIONAL_GAIN * gain * jnp.maximum(back_off * scale * (1 + _stationarity(shared)), allowed),
            gradient_ratio=back_off * shared.gradient_ratio,
            normaliser=jnp.hypot(kept, jnp.sqrt(ACCUMULATION) * error_rms),
            mean_square_error=mean_square,
        )
        cut = jnp.where(wanted > allowed, ratio(allowed, wanted), 1)
        return moved * cut, memory._replace(last_violation=v, mean_error=mean_error), shared

    def _with_violation(self, memory: Row, multiplier: Array, feedback: Feedback) -> Row:
        """Start each new row's reference, and move it towards a violation that is ahead of it."""
        v, is_new = feedback.violation, feedback.updates == 0
        # By default, a multiplier that the user has given acts at once.
        approaches = ((v > 0) | feedback.equality) & ((multiplier == 0) | (self.approach_steps != AUTOMATIC))
        memory = memory._replace(first_violation=jnp.where(is_new & approaches, v, memory.first_violation))
        share_left = ratio(v, reference(memory, feedback.shared)).clip(0, 1)
        magnitude = jnp.maximum(memory.magnitude, jnp.maximum(abs(feedback.bound), abs(v)))
        return memory._replace(
            first_violation=memory.first_violation * toward(1.0, share_left, CATCH_UP),
            last_violation=jnp.where(is_new, v, memory.last_violation),
            magnitude=jnp.where(feedback.bound == 0, 0, magnitude),
        )


def reference(memory: Row, shared: Shared) -> Array:
    """r, the violation that each row is held to for now. It is 0 once the approach is over."""
    return memory.first_violation * shared.approach_left**2


def scale_and_ceiling(shared: Shared, rows: ArrayLike, bound_rms: ArrayLike, stall: ArrayLike) -> tuple[Array, Array]:
    """U and C: from the gradients if they have been read, or else from the values, or else from a guess."""
    is_read, has_loss, spread = shared.steepest_slope > 0, shared.loss_deviation > 0, shared.violation_rms
    # A v that starts on its bound, or has converged, must not be mistaken for one in tiny units.
    guess = ratio(1 / SEARCH_RANGE, jnp.maximum(spread, jnp.maximum(shared.normaliser, bound_rms)))
    secant = ratio(shared.loss_deviation, spread * rows)
    # At the loss's own minimum the ratio of the gradients is 0, however large a λ the bound needs.
    by_gradients = jnp.maximum(shared.gradient_ratio, secant / SECANT_CEILING)
    # Where the loss rises whenever v falls, their changes give the price, which the secant slope understates.
    by_values = secant * jnp.maximum(ratio(shared.gradient_ratio, secant), 1) ** _stationarity(shared)
    # A loss that starts at its minimum moves only as λ², so a ceiling that came from it alone would keep λ near 0.
    ceiling = jnp.where(has_loss, jnp.maximum(SECANT_CEILING * by_values, guess), ratio(SEARCH_RANGE, spread))
    ceiling *= STALL_CEILING**stall
    scale = jnp.where(is_read, by_gradients, jnp.where(has_loss, by_values, guess))
    return scale, jnp.where(is_read, CEILING * CEILING_BASE**shared.opposition * scale, ceiling)


def _with_values(shared: Shared, loss: Array, violation_rms: Array, violation_change: Array) -> tuple[Shared, Array]:
    """Count an update, and add its loss and violation to the statistics. Also say if the loss is a high outlier."""
    updates, change = plus(shared.updates, 1), jnp.where(shared.loss_streak == 0, 0, loss - shared.last_loss)
    rate, above_mean = 1 / jnp.minimum(updates, LONG_WINDOW).astype(float), shared.loss_above_mean + change
    deviation, falls = _clipped(above_mean, shared.loss_deviation), -change > OUTLIER * jnp.spacing(abs(loss))
    # With no readings, the changes of the loss and of v stand in for their gradients.
    slope = jnp.where(shared.steepest_slope > 0, 0, ratio(change, violation_change))
    shared = _with_ratio(shared, abs(slope), -jnp.sign(slope), jnp.where(slope == 0, 0, 1 / SHORT_WINDOW))
    return shared._replace(
        updates=updates,
        violation_rms=running_rms(shared.violation_rms, _clipped(violation_rms, shared.violation_rms), rate),
        loss_deviation=running_rms(shared.loss_deviation, jnp.sqrt(1 - rate) * deviation, rate),
        last_loss=loss,
        loss_above_mean=above_mean - rate * deviation,
        loss_streak=jnp.where(falls, 1, plus(shared.loss_streak, 1)),
    ), above_mean > deviation


def _error_means(memory: Row, shared: Shared, normalised: Array, visits: Array, active: Array) -> tuple[Array, Array]:
    """The next means of z and of rms(z)². They span the same share of the run, even if a row is in few batches."""
    visits = jnp.minimum(visits, shared.updates).astype(float)
    window = jnp.minimum(visits, jnp.sqrt(SHORT_WINDOW * (SHORT_WINDOW + visits)))
    rate = _rms(visits / window, active) / shared.updates.astype(float)
    mean_square = toward(shared.mean_square_error, _rms(normalised, active) ** 2, rate)
    return toward(memory.mean_error, normalised, 1 / window), mean_square


def _with_ratio(shared: Shared, new_ratio: Array, opposition: Array, rate: Array) -> Shared:
    """One step of the geometric mean of the gradient ratio, and of the plain mean of the opposition."""
    old_ratio = jnp.where(shared.gradient_ratio > 0, shared.gradient_ratio, new_ratio)
    return shared._replace(
        gradient_ratio=old_ratio ** (1 - rate) * new_ratio**rate, opposition=toward(shared.opposition, opposition, rate)
    )


def _stationarity(shared: Shared) -> Array:
    """σ, which is near 1 when the optimizer has caught up with λ."""
    return jnp.maximum(shared.opposition, 0) ** 2


def _clipped(x: Array, usual: Array) -> Array:
    """`x` within OUTLIER times its usual size, once that is known."""
    return jnp.where(usual > 0, jnp.clip(x, -OUTLIER * usual, OUTLIER * usual), x)


def _rms(x: Array, among: Array) -> Array:
    """The root mean square of the marked elements. They are scaled first, as their squares could overflow."""
    x = jnp.where(among, abs(x), 0)
    largest = x.max()
    return (
        largest if x.size == 1 else largest * jnp.sqrt(ratio(jnp.sum(ratio(x, largest) ** 2), among.sum(dtype=x.dtype)))
    )


def resumed(multiplier: Array, violation: Array, updates: Array, violation_rms: Array) -> tuple[Row, Shared]:
    """The memories with which a run goes on from these multipliers. There is no approach, and the next weight is λ."""
    zero = jnp.zeros_like(multiplier)
    normaliser = violation_rms * jnp.sqrt(ACCUMULATION * jnp.minimum(updates, LONG_WINDOW).astype(float))
    shared = Auto(jnp.ones(()), jnp.zeros(())).init_shared()
    shared = shared._replace(approach_left=jnp.zeros(()), normaliser=normaliser, violation_rms=violation_rms)
    return Row(zero, violation, zero, zero), shared._replace(updates=updates)


def auto(
    gain: float = 1.0, approach_steps: int | None = None, update_examples: int = 1, max_multiplier: float | None = None
) -> Method:
    """The default: an augmented Lagrangian that measures its own coefficient, so that it needs no tuning.

    v is the violation, and [x]₊ is max(x, 0), or x for an equality. rms is over the active rows: equalities, and those
    with λ > 0 or v > 0. Each step weighs ∇v by w, and each update then sets λ, S and R::

        e = v − r                             the error from the reference r
        ρ = R / √(S² + rms(e)²)               the coefficient
        w = [λ + ρ·e]₊                        no gradient flows through w
        λ ← [λ + (1 + 4·s)·ρ′·e / 55]₊        ρ′ is ρ at the previous v; rms(λ) does not grow past k·C / √P
        S² ← (1 − 0.18·P²)·S² + 0.3·rms(e)²   AdaGrad's sum, which forgets while the error persists
        R ← 1.8·k·max((1 + σ)·U, rms(λ))      the most that ρ·e may add to λ

        P = rms(mean z)² / mean rms(z)²       the persistence of z = e / √(S² + rms(e)²), from 0 to 1
        s = P·min(rms(e) / V, 1)²             the stall; V is the RMS of v over 500 updates
        k = gain·0.3^q                        q = rms(r) / √(rms(r)² + rms(e)²) is 0 after the approach

    In an update, e is clipped to ±5·S, and for S, P and s a row with λ = 0 counts only the positive part of its e.

    Under `value_and_grad` and `constrained`, the multiplier scale U is a running geometric mean of the ratio that
    `read_gradients` gives, o is its opposition, σ = max(o, 0)², and the ceiling is C = 3·7^o·U. Under `penalty` and
    `observe`, U starts from the secant slope std(loss) / V per active row, and C = 20·300^s·U. `scale_and_ceiling` has
    the details. Either way the units of the loss and of the constraint do not matter. With no loss given, λ has to grow
    from a small guess, and may overshoot. The reference r starts at the first violation, falls to 0 as the square of
    the time left in the approach, and follows v down if v falls faster. λ is halved while the run diverges.
    docs/auto.md derives the rule.

    Args:
        gain: How hard the rule pushes. It has no units. Try 3 if a bound is not met in time, and 0.3 if the loss
            suffers. It may be traced.
        approach_steps: The number of updates over which a bound that starts out broken is tightened. It may be
            traced. None chooses up to 1,000, and fewer if v moves easily or the loss has stopped falling, and 0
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
