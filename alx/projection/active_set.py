"""The nearest step that meets linearised equalities and inequalities."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from alx._numerics import ratio
from alx.projection.linear_algebra import Vector, each, where
from alx.projection.linearization import Linearization, Solution


class Search(NamedTuple):
    solution: Solution
    working: Vector  # The rows held with equality.
    settled: Vector  # The last working set with no negative multiplier.
    multipliers: Vector  # Never negative on an inequality.
    done: Array
    iteration: Array


def has_inequalities(linear: Linearization) -> bool:
    return any(np.any(part) for part in linear.is_inequality.parts)


def violated(linear: Linearization, rows: Vector, held: Vector | None = None) -> Vector:
    """The rows' values, with 0 for an inequality that holds, unless it is `held` as an equality."""
    inside = (rows < 0) & linear.is_inequality
    return where(inside if held is None else inside & ~held, 0, rows)


def nearest(
    linear: Linearization,
    target: Vector | None,
    offset: Vector,
    damping: Array | float = 0.0,
    held: Vector | None = None,
    guess: Vector | None = None,
) -> tuple[Solution, Vector | None]:
    """Move `target` the least way to J·step + offset = 0, or ≤ 0 on inequalities not `held`; also which rows bind.

    This is non-negative least squares on the multipliers, by the active-set method of Lawson and Hanson,
    taking in every broken row at once. If the rows contradict each other it leaves the least violation.
    `guess` is at the multipliers: the search starts from the rows where it is positive, if there are any.
    """
    if not has_inequalities(linear):
        return linear.solve(None, target, offset, damping, guess), None
    equality = each(lambda flag, row: jnp.zeros_like(row, bool) | np.logical_not(flag), linear.is_inequality, offset)
    equality = equality if held is None else equality | held
    start = offset if target is None else linear.apply(target) + offset

    def revise(search: Search) -> Search:
        solution = linear.solve(search.working, target, offset, damping, search.multipliers)
        pulling = search.working & ~equality & (solution.multipliers < 0)
        multipliers, released = _release(search.multipliers, solution.multipliers, pulling, linear.exact)
        moved = linear.apply(solution.change)
        broken = ~search.working & (start + moved > abs(solution.change).max() * linear.precision)
        settled = ~pulling.any()
        # Back at the same rows: rounding alone broke the ones last taken in.
        done = settled & ~(broken.any() & (search.working ^ search.settled).any())
        working = where(done, search.working, where(settled, search.working | broken, search.working & ~released))
        last_settled = where(settled, search.working, search.settled)
        return Search(solution, working, last_settled, multipliers, done, search.iteration + 1)

    guess = offset.zeros() if guess is None else where(equality | (guess > 0), guess, 0)
    working = equality | where((abs(guess) > 0).any(), guess > 0, start > 0)
    done = ~working.any()
    blank = Solution(linear.origin, offset.zeros(), offset.zeros(), done)
    search = Search(blank, working, ~working, guess, done, jnp.zeros((), jnp.int32))
    rounds = 20 + 4 * offset.size if linear.exact else 50
    search = lax.while_loop(lambda search: ~search.done & (search.iteration < rounds), revise, search)
    return search.solution._replace(converged=search.solution.converged & search.done), search.working


def _release(multipliers: Vector, trial: Vector, pulling: Vector, one_at_a_time: bool) -> tuple[Vector, Vector]:
    """Which pulling rows to free. Going towards `trial` only until a multiplier reaches 0 cannot cycle."""
    if not one_at_a_time:
        return where(pulling, 0, trial), pulling
    reach = where(pulling, each(ratio, multipliers, multipliers - trial), 1)
    share = -(-reach).max()
    released = pulling & ~(reach > share)
    return where(released, 0, multipliers * (1 - share) + trial * share), released
