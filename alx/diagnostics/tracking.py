"""Following a run from inside jit: `metrics` for a logger, and `keep_best` for the best feasible model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from alx import _arrays, _checks, _models
from alx._arrays import PyTree, mapped
from alx._wrappers import ConstrainedState
from alx.diagnostics.rule import named_states, tolerance_of, values_of
from alx.measurement.measurement import from_probabilities
from alx.multipliers.sides import excess_over, least_side
from alx.multipliers.state import DualState, pair_up


def metrics(duals_or_opt_state: PyTree) -> dict[str, Array]:
    """Scalars that describe every constraint, keyed "name/quantity". It works under jit.

    A dual state gives the latest `value` and `violation`, its `bound` (or `low` and `high`), `multiplier`,
    `updates` and `skipped`; the `price`, which is λ averaged over the last tenth of the run; and the
    `peak_violation` and `cumulative_violation` of the run. For an array of constraints, the value, violations
    and bound are those of each step's worst element, and the multiplier and price are the largest in size;
    this reads every row. A projection gives `residual`, `skipped` and `unconverged`. States that are stacked, as by
    `vmap`, give one entry for each run.

    Example:
        >>> duals, _ = alx.observe({"gap": alx.at_most(0.25)}, {"gap": 0.5})
        >>> float(alx.metrics(duals)["gap/value"])
        0.75
    """
    found: dict[str, Array] = {}
    for name, state in named_states(_models.unwrapped(duals_or_opt_state)).items():
        if isinstance(state, DualState):
            own = mapped(_dual_metrics, state.skipped)(state)
        elif isinstance(state, ConstrainedState):
            own = {"skipped": state.skipped}
        else:
            own = {"residual": state.residual, "skipped": state.skipped, "unconverged": state.unconverged}
        found |= {f"{name}/{key}": value for key, value in own.items()}
    return found


def _dual_metrics(state: DualState) -> dict[str, Array]:
    last = state.history.latest
    seen, outside = least_side(state.kind, state.window.observations) > 0, excess_over(state.kind, state.bound, last)
    bounds = {"bound": state.bound}
    if state.kind == "between":
        bounds = {"low": state.bound[..., 0], "high": state.bound[..., 1]}
    worst = jnp.argmax(jnp.where(seen, outside, -jnp.inf))
    latest = {"value": last, "violation": outside}
    latest = {key: jnp.where(seen, array, jnp.nan) for key, array in latest.items()}
    return {key: jnp.ravel(array)[worst] for key, array in (latest | bounds).items()} | {
        "multiplier": _largest(state.multiplier),
        "price": _largest(state.history.price),
        "peak_violation": state.summary.peak,
        "cumulative_violation": state.summary.cumulative,
        "updates": state.window.updates.max(),
        "skipped": state.skipped,
    }


def _largest(array: Array) -> Array:
    return jnp.ravel(array)[jnp.argmax(abs(array))]


class Best(NamedTuple):
    """The parameters with the lowest loss among those measured feasible, else the least violating.

    Attributes:
        params: Those parameters.
        loss: Their loss.
        violation: Their worst violation, in its constraint's own units; negative if all hold with room.
        feasible: Whether every element was measured, and held.
    """

    params: PyTree
    loss: Array
    violation: Array
    feasible: Array


def init_best(params: PyTree) -> Best:
    """A tracker that has seen nothing yet, with an infinite loss and violation. See `keep_best`."""
    return _arrays.copy(Best(params, jnp.array(jnp.inf), jnp.array(jnp.inf), jnp.array(False)))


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
    A candidate with a loss or a value that is not finite, or with nothing measured, is passed over, and
    one that leaves some element unmeasured is not feasible.

    Args:
        best: From `init_best`, or the last call.
        params: The candidate; any pytree.
        loss: Its loss.
        duals: The constraints.
        values: Its constrained values, as given to `penalty`.
        tolerance: The violation that still counts as feasible. By default that of `report`.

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
    worst, feasible = jnp.array(-jnp.inf), jnp.array(True)
    for name, state, entry in pair_up(duals, values, "values")[0]:
        value, measured = values_of(name, state, entry)
        excess = jnp.where(jnp.isfinite(value), excess_over(state.kind, state.bound, value), jnp.inf)
        worst = jnp.maximum(worst, jnp.max(excess, where=measured, initial=-jnp.inf))
        feasible &= jnp.all(measured & (excess <= tolerance_of(state, tolerance))) & ~from_probabilities(entry)
    finite = jnp.isfinite(loss) & jnp.isfinite(worst)
    better = jnp.where(best.feasible, feasible & (loss < best.loss), feasible | (worst < best.violation))
    return _arrays.select(finite & better, Best(params, loss, worst, feasible), best)
