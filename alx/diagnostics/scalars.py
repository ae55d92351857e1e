"""`metrics`: a flat dictionary for any logger."""

import jax.numpy as jnp
from jax import Array

from alx._trees import PyTree, mapped
from alx.diagnostics.rule import excess_of, named_states
from alx.multipliers.sides import least_side
from alx.multipliers.state import DualState
from alx.wrappers.constrained import ConstrainedState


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
    for name, state in named_states(duals_or_opt_state).items():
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
    seen, outside = least_side(state.kind, state.window.observations) > 0, excess_of(state, last)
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
