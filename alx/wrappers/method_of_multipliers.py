"""The method of multipliers, which sets λ when the optimizer has a line search.

A line search comes close to minimising its objective, and loss + λ·v may have no minimum. So the penalty gains a
quadratic term ρv²/2, and λ and ρ stay fixed for many steps of the optimizer. Those steps are one outer iteration. At
its end λ ← λ + ρv, and ρ grows if v has shrunk too slowly. No constant here depends on the problem's units.

References:
    Hestenes, 1969. Multiplier and gradient methods.
    Nocedal and Wright, 2006. Numerical Optimization, sections 17.3 and 17.4.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from alx._arrays import PyTree, norm, plus, ratio, select
from alx.measurement.measurement import Measurement, checked, weights_of
from alx.methods.protocol import Feedback, Method
from alx.multipliers import indexed
from alx.multipliers.penalty import penalty, pressure
from alx.multipliers.state import DualState

CHECK_EVERY = 4  # Progress is checked after this many steps, because a single step is often short by chance.
HORIZON = 100  # A run counts as at least this long. Else a slow start would set λ far from any minimum.
PROBE = 0.1  # ρ is estimated from a trial move of this share of the parameters' norm.
STIFFNESS = 10.0  # ρ starts where the trial move costs several times more in penalty than it can gain in loss.
GROWTH = 4.0  # ρ grows by this factor when an outer iteration fails to shrink the residual by the same factor.
SOLVED = 0.1  # An outer iteration's problem counts as solved when the gradient has fallen to this share of its first.
RUNAWAY = 10.0  # A step is rejected if it makes a residual this many times greater than both it and its `reach` were.


class AugmentedLagrangian(Method):
    """The penalty of one outer iteration. λ moves only when that iteration `is_over`."""

    rho: Array
    is_over: Array

    def residual(self, multiplier: Array, violation: Array, equality: bool) -> Array:
        """The violation, clipped so that λ + ρ·residual is an allowed multiplier. It is 0 at a KKT point."""
        ceiling = jnp.inf if self.max_multiplier is None else self.max_multiplier
        floor = -ceiling if equality else 0
        return violation.clip((floor - multiplier) / self.rho, (ceiling - multiplier) / self.rho)

    def penalty(self, multiplier: Array, memory: None, violation: Array, equality: bool) -> Array:
        """λ·v + ρv²/2 while λ + ρv is an allowed multiplier, and continued linearly beyond that."""
        residual = lax.stop_gradient(self.residual(multiplier, violation, equality))
        beyond = violation - residual
        slope = jnp.where((beyond < 0) & (not equality), 0, multiplier + self.rho * residual)
        return residual * (multiplier + self.rho / 2 * residual) + slope * beyond

    def update(self, multiplier: Array, memory: None, feedback: Feedback) -> tuple[Array, None]:
        return multiplier + jnp.where(self.is_over, self.rho * feedback.violation, 0), None


class OuterIteration(NamedTuple):
    """The outer iteration in progress. From `rho` on, each field has an entry for each dual state.

    Attributes:
        steps: The number of steps in the whole run.
        recent: How far the objective has moved since progress was last checked.
        progress: How far the objective has fallen in this outer iteration.
        first_slope: The norm of the objective's gradient when this outer iteration began, or 0 before that.
        rho: The coefficient of the quadratic term.
        ceiling: The greatest ρ allowed. Beyond it, the loss would be lost in the penalty's rounding error.
        reach: How much the constraint changes over the trial move, or its distance from the bound if that is more.
        residual: The residual's norm at the end of the last outer iteration.
        idle: Whether the constraint is slack with no λ, so that it has no part in the objective.
        unsized: Whether to estimate ρ at the next step: at the start, after slow progress, and on ceasing to be idle.
    """

    steps: Array
    recent: Array
    progress: Array
    first_slope: Array
    rho: Array
    ceiling: Array
    reach: Array
    residual: Array
    idle: Array
    unsized: Array

    @classmethod
    def first(cls, states: int) -> "OuterIteration":
        numbers = [jnp.zeros(shape) for shape in [()] * 3 + [(states,)] * 4]
        return cls._make([jnp.zeros((), jnp.int32), *numbers, jnp.zeros(states, bool), jnp.ones(states, bool)])

    def augmented(self, states: list[DualState], is_over: Array | bool = False) -> list[DualState]:
        """The states, with the augmented Lagrangian in place of their own methods."""
        return [
            replace(
                state,
                method=AugmentedLagrangian(rho, jnp.asarray(is_over), max_multiplier=state.method.max_multiplier),
                memory=None,
                shared_memory=None,
            )
            for state, rho in zip(states, self.rho, strict=True)
        ]

    def after(
        self, fall: Array, slope: Array, term: Array, residual: Array, rejected: Array, idle: Array
    ) -> tuple["OuterIteration", Array]:
        """The record after a step, and whether the outer iteration is over.

        The step began at a gradient of norm `slope`, lowered the objective by `fall`, and ended at a penalty of `term`.
        """
        steps, fall = plus(self.steps, 1), jnp.where(rejected, 0, fall)
        recent, progress, is_checked = self.recent + abs(fall), self.progress + fall, steps % CHECK_EVERY == 0
        # Moving λ raises the objective by ρ·residual². It is time to do so when that is more than the search would
        # gain, at its recent pace, if the run went on for as long again. It is also time when the penalty is negative,
        # which is when the move would shrink λ: the search is then being paid to leave the bound.
        rise, gain = self.rho * residual * residual, recent / CHECK_EVERY * steps.clip(HORIZON).astype(float)
        is_over = is_checked & ~rejected & ((gain <= rise.sum()) | (term < 0))
        first_slope = jnp.where(self.first_slope > 0, self.first_slope, slope)
        # If the search stalled, or spent its steps on the loss, a greater ρ would only make its problem harder.
        solved = is_over & (slope < SOLVED * first_slope) & (progress < rise)
        # A line search compares values, so it finds a point to half the digits. A residual below that is not slow.
        slow = solved & (GROWTH * residual > self.residual) & (residual > jnp.finfo(rise.dtype).eps ** 0.5 * self.reach)
        return self._replace(
            steps=steps,
            recent=jnp.where(is_checked, 0, recent),
            progress=jnp.where(is_over, 0, progress),
            first_slope=jnp.where(is_over, 0, first_slope),
            rho=jnp.where(rejected | slow, jnp.minimum(GROWTH * self.rho, self.ceiling), self.rho),
            residual=jnp.where(is_over, residual, self.residual),
            idle=idle,
            unsized=slow | self.idle & ~idle,
        ), is_over

    def runs_away(self, before: Array, after: Array) -> Array:
        """Whether a step made a residual far greater, which suggests that the objective has no minimum at this ρ."""
        return jnp.any(after > RUNAWAY * jnp.maximum(before, self.reach))


def with_estimated_rho(
    outer: OuterIteration,
    states: list[DualState],
    loss_at: Callable[[PyTree], Array],
    values_at: Callable[[PyTree], list[PyTree]],
    params: PyTree,
    loss_gradient: PyTree,
) -> OuterIteration:
    """Where it is due, raise ρ to STIFFNESS·Δloss / Δv², from a trial move each way along the constraint's gradient.

    A network's loss grows steeper as it learns. So whenever the run has doubled in length, ρ may double too, up to
    Δloss / Δv². Up to there the penalty curves no more than the loss does, and so does not slow the search.
    """

    def evaluate(point: PyTree) -> tuple[Array, list[Measurement]]:
        violations = penalty(states, values_at(point))[1]
        return jnp.asarray(loss_at(point), float), [_counted(*pair) for pair in zip(states, violations, strict=True)]

    def changes(chosen: Array) -> tuple[Array, Array]:
        """Δloss and Δv for the state that the one-hot vector `chosen` marks."""
        normal = optax.tree.conj(jax.grad(lambda point: chosen @ jnp.stack(pressure(states, values_at(point))))(params))
        normal = select(norm(normal) == 0, loss_gradient, normal)  # A squared norm has no gradient at 0, for one.
        length = ratio(PROBE * _or_one(norm(params)), norm(normal))

        def moved(side: Array) -> PyTree:
            return jax.tree.map(lambda x, n: x + (side * length).astype(x.dtype) * n, params, normal)

        losses, seen = lax.map(lambda side: evaluate(moved(side)), jnp.array([0.0, -1.0, 1.0]))
        reach = jnp.stack([_reach(state, one) for state, one in zip(states, seen, strict=True)])
        return _or_one(_greatest_finite(abs(losses - losses[0]))), _or_one(chosen @ reach)

    def estimated() -> OuterIteration:
        loss_change, reach = lax.map(changes, jnp.eye(len(states)))
        matched = loss_change / reach / reach
        rho = jnp.where(outer.unsized, STIFFNESS * matched, jnp.minimum(matched, 2 * outer.rho))
        return outer._replace(
            rho=jnp.maximum(outer.rho, rho),
            ceiling=jnp.maximum(outer.ceiling, rho / jnp.finfo(rho.dtype).eps),
            reach=reach,
        )

    return lax.cond(outer.unsized.any() | (lax.population_count(outer.steps) == 1), estimated, lambda: outer)


def residuals(augmented: list[DualState], violations: list[PyTree]) -> Array:
    """For each state, the norm of `AugmentedLagrangian.residual`."""

    def residual(state: DualState, violation: PyTree) -> Array:
        seen, method = _counted(state, violation), cast(AugmentedLagrangian, state.method)
        multiplier = indexed.take_rows(state, seen.index).side_multiplier
        return norm(seen.weight * method.residual(multiplier, seen.value, state.kind == "equal_to"))

    return jnp.stack([residual(*pair) for pair in zip(augmented, violations, strict=True)])


def _counted(state: DualState, violation: PyTree) -> Measurement:
    """The violation, with a weight of 1 where it is present and 0 elsewhere."""
    if getattr(violation, "features", None) is not None:
        raise TypeError(
            "A constraint has features=, but the optimizer has a line search, which needs the same points at every "
            "step. Fix the points, and give the state a multiplier for each with shape=; or use Adam."
        )
    seen = checked("violation", violation, state.bound.shape)
    return Measurement(seen.value, weight=(weights_of(seen) > 0).astype(float), index=seen.index)


def _reach(state: DualState, seen: Measurement) -> Array:
    """`OuterIteration.reach`. `seen` has a leading axis, for the starting point and then each trial move."""
    start, present = seen.value[0], seen.weight[0] > 0
    broken = norm(jnp.where(present & ((start > 0) | (state.kind == "equal_to")), start, 0))
    nearest = abs(jnp.max(start, where=present, initial=-jnp.inf))
    changes = jax.vmap(lambda value: norm(jnp.where(present, value - start, 0)))(seen.value)
    return _greatest_finite(jnp.append(changes, jnp.stack([broken, nearest])))


def _greatest_finite(sizes: Array) -> Array:
    return jnp.max(sizes, where=jnp.isfinite(sizes), initial=0)


def _or_one(size: Array) -> Array:
    """A size of 0 gives no scale, and then any scale will do."""
    return jnp.where(size > 0, size, 1)
