"""What `constrained` has to know of particular optimizers, which it tells by their states."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from optax import contrib

from alx._replicas import AxisName
from alx._trees import PyTree, edit_nodes, nodes
from alx._wrappers import LINE_SEARCHES, refuse
from alx.multipliers.sides import excess_over
from alx.multipliers.state import DualState
from alx.wrappers.objective import without_own

WITHOUT_SEARCH = {
    optax.ScaleByLBFGSState: (
        "is L-BFGS with no line search, which would take the moves of λ for curvature. "
        "Leave linesearch at its default, as in optax.lbfgs()."
    )
}
WITH_REPLICAS = {
    LINE_SEARCHES: (
        "has a line search, which takes gradients of its own and would not average them over axis_name. "
        "Leave axis_name out, and shard the batch under jit."
    )
}


def check(state: optax.OptState, axis_name: AxisName) -> None:
    reasons: dict[Any, str] = {} if axis_name is None else WITH_REPLICAS
    refuse(state, reasons if searches(state) else WITHOUT_SEARCH, "constrained")


def searches(state: optax.OptState) -> bool:
    return bool(nodes(state, LINE_SEARCHES))


def trained(params: PyTree) -> PyTree:
    """The weights that the gradient belongs to."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def is_at_model(state: optax.OptState) -> Array:
    """False while SAM has the parameters at a perturbed point, which the bound is not about."""
    return jnp.array([sam.steps_since_sync == 0 for _, sam in nodes(state, contrib.SAMState)], bool).all()


def accepted(extra_args: dict[str, Any], state: optax.OptState) -> dict[str, Any]:
    """SAM refuses every argument but its own."""
    return without_own(extra_args) if nodes(state, contrib.SAMState) else extra_args


def without_false_plateau(state: optax.OptState, duals: PyTree) -> optax.OptState:
    """The objective rises while λ is being found. So a plateau counts only once every constraint has settled."""

    def restarted(node: Any) -> Any:
        settled = jnp.stack([_has_settled(dual) for _, dual in nodes(duals, DualState)]).all()
        return node._replace(best_value=jnp.where(settled, node.best_value, jnp.inf))

    return edit_nodes(state, contrib.ReduceLROnPlateauState, restarted)


def _has_settled(dual: DualState) -> Array:
    """Whether each element is slack with no λ, or as near its bound as its noise can tell."""
    history = dual.history
    excess = excess_over(dual.kind, dual.bound, history.level, history.level)
    return jnp.all(jnp.where(dual.multiplier == 0, excess, abs(excess)) <= history.roughness)
