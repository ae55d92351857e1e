"""Keeping the best feasible model of a run."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from alx import _checks, _trees
from alx._trees import PyTree
from alx.diagnostics.readings import default_tolerance, excess, measured_rows
from alx.multipliers.indexed import take_rows
from alx.multipliers.state import pair_up


class Best(NamedTuple):
    """The parameters with the lowest loss among those measured feasible, else the least violating.

    Attributes:
        params: Those parameters.
        loss: Their loss.
        violation: Their worst violation, in its constraint's own units; negative if all hold with room.
        feasible: Whether they were measured feasible.
    """

    params: PyTree
    loss: Array
    violation: Array
    feasible: Array


def init_best(params: PyTree) -> Best:
    """A tracker that has seen nothing yet, with an infinite loss and violation. See `keep_best`."""
    return _trees.copy(Best(params, jnp.array(jnp.inf), jnp.array(jnp.inf), jnp.array(False)))


def keep_best(
    best: Best,
    params: PyTree,
    loss: ArrayLike,
    duals: PyTree,
    values: PyTree,
    *,
    tolerance: float | None = None,
) -> Best:
    """Keep `params` if they are better than the best so far. It works under jit.

    Measure on the whole data set, or a large held-out part: the best of many minibatches is a lucky one.
    A candidate with a loss or a value that is not finite, or with nothing measured, is passed over.

    Args:
        best: From `init_best`, or the last call.
        params: The candidate; any pytree.
        loss: Its loss.
        duals: The constraints.
        values: Its constrained values, as given to `penalty`.
        tolerance: The violation that still counts as feasible. By default none for an inequality, and the
            default of `report` for an equality.

    Example:
        >>> dual, best = alx.at_most(1.0), alx.init_best(0.0)
        >>> for x in (0.5, 2.0, 0.75):
        ...     best = alx.keep_best(best, x, loss=-x, duals=dual, values=x)
        >>> float(best.params), bool(best.feasible)
        (0.75, True)
    """
    given, kept = (jax.tree.map(lambda x: (jnp.shape(x), jnp.result_type(x).name), p) for p in (params, best.params))
    if jax.tree.leaves(given) != jax.tree.leaves(kept):
        raise ValueError(f"params has shapes and dtypes {given}, but init_best was given {kept}. Make them match.")
    loss = _checks.single_float("loss", loss)
    limit = None if tolerance is None else _checks.setting("tolerance", tolerance, at_least=0)
    worst, feasible, finite = jnp.array(-jnp.inf), jnp.array(True), jnp.isfinite(loss)
    for name, state, given in pair_up(duals, values, "values")[0]:
        measured = measured_rows(name, state, given)
        rows, present = take_rows(state, measured.index), measured.weight > 0
        outside = jnp.where(present, excess(rows, measured.value), -jnp.inf)
        default = default_tolerance(rows) if state.kind == "equal_to" else 0
        feasible &= present.any() & jnp.all(outside <= (default if limit is None else limit))
        finite &= present.any() & _trees.all_finite(jnp.where(present, outside, 0))
        worst = jnp.maximum(worst, outside.max())
    better = jnp.where(best.feasible, feasible & (loss < best.loss), feasible | (worst < best.violation))
    return _trees.select(finite & better, Best(params, loss, worst, feasible), best)
