"""The method of multipliers, which sets λ when the optimizer has a line search.

A line search all but minimises what it is given, and λ·v alone may have no minimum. So the penalty gains a quadratic
term, and λ and its coefficient ρ hold still for a round of steps. Then λ ← λ + ρv, and ρ grows if that is too slow.
Every constant here is a pure number.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from alx._numerics import is_finite, plus, ratio
from alx._trees import PyTree, select
from alx.measurement import pooling
from alx.measurement.measurement import Measurement, checked
from alx.methods.protocol import Feedback, Method
from alx.multipliers import indexed
from alx.multipliers.penalty import penalty, pressure
from alx.multipliers.state import DualState, parts_of

SPAN = 4  # Steps between looks at the objective's fall. One step alone is often short by chance.
PROBE = 0.1  # The move that sizes ρ, as a share of the parameters' norm.
STIFFNESS = 10.0  # ρ starts so that such a move costs several times more in penalty than it can gain in loss.
GROWTH = 4.0  # ρ grows by this when a round fails to shrink the residual by as much.
SOLVED = 0.1  # A round counts as solved when the gradient has fallen to this share of its first size.
RUNAWAY = 10.0  # No step may make a residual this many times greater than it was, and than its reach.


class Held(Method):
    """The augmented Lagrangian, with a λ that moves only when the round `is_over`."""

    rho: Array
    is_over: Array

    def residual(self, multiplier: Array, violation: Array, equality: bool) -> Array:
        """As much of the violation as λ can answer, by a step of ρ times it."""
        ceiling = jnp.inf if self.max_multiplier is None else self.max_multiplier
        return violation.clip(
            ((-ceiling if equality else 0) - multiplier) / self.rho, (ceiling - multiplier) / self.rho
        )

    def penalty(self, multiplier: Array, memory: None, violation: Array, equality: bool) -> Array:
        residual = lax.stop_gradient(self.residual(multiplier, violation, equality))
        beyond = violation - residual  # Past the floor of λ the slope is 0, and past its cap it is the cap.
        slope = multiplier + self.rho * residual
        slope = jnp.where((beyond < 0) & (not equality), 0, slope)
        return residual * (multiplier + self.rho / 2 * residual) + slope * beyond

    def update(self, multiplier: Array, memory: None, feedback: Feedback) -> tuple[Array, None]:
        return multiplier + jnp.where(self.is_over, self.rho * feedback.violation, 0), None


class Round(NamedTuple):
    """The round in progress. From `rho` on, each field has an entry for each dual state.

    Attributes:
        steps: Steps taken in the whole run.
        recent: How far the objective has moved since the last look.
        progress: How far it has fallen in this round.
        first_slope: The norm of its gradient when the round began; 0 before that.
        rho: The coefficient of the quadratic term.
        ceiling: Where that stops growing: the loss would be lost in rounding.
        reach: How much the constraint changes over a short move, or how far it is from its bound if that is more.
        residual: The residual's norm when the last round ended.
        idle: Whether the state has no part in the objective at present.
        unsized: Whether ρ is to be sized: at the start, after a slow round, and on ceasing to be idle.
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
    def first(cls, states: int) -> "Round":
        numbers = [jnp.zeros(shape) for shape in [()] * 3 + [(states,)] * 4]
        return cls._make([jnp.zeros((), jnp.int32), *numbers, jnp.zeros(states, bool), jnp.ones(states, bool)])

    def held(self, states: list[DualState], is_over: Array | bool = False) -> list[DualState]:
        """The states, under this round's rule in place of their own."""
        over = jnp.asarray(is_over)
        return [
            state.replace(method=Held(rho, over, max_multiplier=state.method.max_multiplier))
            for state, rho in zip(states, self.rho, strict=True)
        ]

    def after(self, fall: Array, slope: Array, residual: Array, refused: Array, idle: Array) -> tuple["Round", Array]:
        """The round after a step that lowered the objective by `fall` from `slope`, and whether λ is to move."""
        steps, fall = plus(self.steps, 1), jnp.where(refused, 0, fall)
        recent, progress, looks = self.recent + abs(fall), self.progress + fall, steps % SPAN == 0
        rise = self.rho * residual * residual  # Of the objective, if λ moves.
        # It is time when that outweighs what the search could still gain in a run as long again.
        is_over = looks & ~refused & (recent * (steps // SPAN).astype(float) <= rise.sum())
        first_slope = jnp.where(self.first_slope > 0, self.first_slope, slope)
        # If the search stalled, or was busy with the loss, a greater ρ would only make its work harder.
        solved = is_over & (slope < SOLVED * first_slope) & (progress < rise)
        slow = solved & (GROWTH * residual > self.residual)
        return self._replace(
            steps=steps,
            recent=jnp.where(looks, 0, recent),
            progress=jnp.where(is_over, 0, progress),
            first_slope=jnp.where(is_over, 0, first_slope),
            rho=jnp.where(refused | slow, jnp.minimum(GROWTH * self.rho, self.ceiling), self.rho),
            residual=jnp.where(is_over, residual, self.residual),
            idle=idle,
            unsized=slow | self.idle & ~idle,
        ), is_over

    def runs_away(self, before: Array, after: Array) -> Array:
        """Whether a step took a residual far beyond anything seen: the objective may have no minimum at this ρ."""
        return jnp.any(after > RUNAWAY * jnp.maximum(before, self.reach))


def sized(
    current: Round,
    states: list[DualState],
    loss_at: Callable[[PyTree], Array],
    values_at: Callable[[PyTree], list[PyTree]],
    params: PyTree,
    loss_gradient: PyTree,
) -> Round:
    """The round, with ρ sized where that is due, by how the loss and the constraint answer a short move each way."""

    def look(point: PyTree) -> tuple[Array, list[Measurement]]:
        violations = penalty(states, values_at(point))[1]
        return jnp.asarray(loss_at(point), float), [_counted(*pair) for pair in zip(states, violations, strict=True)]

    def probe(mix: Array) -> tuple[Array, Array]:
        normal = optax.tree.conj(jax.grad(lambda point: mix @ jnp.stack(pressure(states, values_at(point))))(params))
        normal = select(norm(normal) == 0, loss_gradient, normal)  # As for a norm at 0.
        length = ratio(PROBE * _or_one(norm(params)), norm(normal))

        def moved(side: Array) -> PyTree:
            return jax.tree.map(lambda x, n: x + (side * length).astype(x.dtype) * n, params, normal)

        losses, seen = lax.map(lambda side: look(moved(side)), jnp.array([0.0, -1.0, 1.0]))
        reach = jnp.stack([_reach(state, one) for state, one in zip(states, seen, strict=True)])
        return _or_one(_greatest(abs(losses - losses[0]))), _or_one(mix @ reach)

    def measured() -> Round:
        worth, reach = lax.map(probe, jnp.eye(len(states)))
        rho = jnp.where(current.unsized, STIFFNESS * worth / reach / reach, 0)
        return current._replace(
            rho=jnp.maximum(current.rho, rho),
            ceiling=jnp.maximum(current.ceiling, rho / jnp.finfo(rho.dtype).eps),
            reach=jnp.where(current.unsized, reach, current.reach),
        )

    return lax.cond(current.unsized.any(), measured, lambda: current)


def residuals(held: list[DualState], violations: list[PyTree]) -> Array:
    """For each state, the norm of the step that λ would take, over ρ."""

    def residual(state: DualState, violation: PyTree) -> Array:
        seen = _counted(state, violation)
        rows, _ = parts_of(indexed.take_rows(state, seen.index))
        return norm(
            seen.weight * cast(Held, state.method).residual(rows.multiplier, seen.value, state.kind == "equal_to")
        )

    return jnp.stack([residual(*pair) for pair in zip(held, violations, strict=True)])


def _counted(state: DualState, violation: PyTree) -> Measurement:
    """The violation, with a weight of 1 where it counts and 0 elsewhere."""
    seen = checked("violation", violation, state.bound.shape)
    return Measurement(seen.value, weight=(pooling.weights_of(seen) > 0).astype(float), index=seen.index)


def _reach(state: DualState, seen: Measurement) -> Array:
    """`seen` has a leading axis, for the start and then each move."""
    start, counts = seen.value[0], seen.weight[0] > 0
    broken = norm(jnp.where(counts & ((start > 0) | (state.kind == "equal_to")), start, 0))
    nearest = abs(jnp.max(start, where=counts, initial=-jnp.inf))
    changes = jax.vmap(lambda value: norm(jnp.where(counts, value - start, 0)))(seen.value)
    return _greatest(jnp.append(changes, jnp.stack([broken, nearest])))


def norm(tree: PyTree) -> Array:
    """Scaled first, as the squares of small or large units would leave the range of floats."""
    leaves = [abs(leaf).astype(float) for leaf in jax.tree.leaves(tree)]
    scale = jnp.stack([leaf.max(initial=0) for leaf in leaves]).max()
    return scale * optax.tree.norm([ratio(leaf, scale) for leaf in leaves])


def _greatest(sizes: Array) -> Array:
    return jnp.max(sizes, where=is_finite(sizes), initial=0)


def _or_one(size: Array) -> Array:
    """Where there is nothing to measure, any unit will do."""
    return jnp.where(size > 0, size, 1)
