"""One step of `constrained` around an optimizer that has a line search.

Between steps the optimizer's state holds the loss's value and gradient alone. So `optax.value_and_grad_from_state`
returns what it says, and L-BFGS compares two gradients of one objective, whatever has become of λ or the bound.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from alx._trees import PyTree, all_finite, edit_nodes, nodes, select
from alx._wrappers import LINE_SEARCHES
from alx.multipliers.state import pair_up
from alx.multipliers.update import observe
from alx.wrappers import rounds
from alx.wrappers.objective import Penalty, absent_unless, arguments_of, penalised, pushed, without_own

ROUNDING = 4  # Epsilons by which two evaluations of one objective may differ.


class SearchState(struct.PyTreeNode):
    round: rounds.Round
    inner_state: optax.OptState


def step(
    inner: optax.GradientTransformationExtraArgs,
    updates: PyTree,
    state: SearchState,
    params: PyTree,
    given: Penalty,
    extra_args: dict[str, Any],
) -> tuple[PyTree, SearchState, PyTree, Array]:
    """The step, the next states, and whether the objective was finite at `params`."""
    if any(extra_args.get(name) is None for name in ("value", "value_fn")):
        raise TypeError(
            "optimizer has a line search, which needs the loss: "
            "call update(grads, opt_state, params, value=loss, grad=grads, value_fn=loss_fn)."
        )
    entries, structure = pair_up(given.duals, None, "duals")
    duals = [dual for _, dual, _ in entries]

    def values_at(point: PyTree) -> list[PyTree]:
        return [value for _, _, value in pair_up(given.duals, given.values_at(point), "constraint_value")[0]]

    passed = arguments_of(extra_args["value_fn"], extra_args)
    loss_at = functools.partial(extra_args["value_fn"], **passed)
    current = rounds.sized(state.round, duals, loss_at, values_at, params, updates)
    penalty = Penalty(current.held(duals), values_at)

    term, before, push = penalty.with_gradient(params)
    grads = pushed(updates, push)
    extra = penalised(without_own(extra_args), penalty, term, grads) | passed
    steps, inner_state = inner.update(grads, _resumed(state.inner_state, params, push, grads), params, **extra)
    objective = _search_of(inner_state).value.astype(float)
    inner_state = _undiscouraged(inner_state, _search_of(state.inner_state).learning_rate, extra["value"], term)

    term, after, push = penalty.with_gradient(optax.apply_updates(params, steps))
    residual_before, residual = (rounds.residuals(penalty.duals, seen) for seen in (before, after))
    refused = ~all_finite((steps, objective, term, push)) | current.runs_away(residual_before, residual)
    residual = jnp.where(refused, residual_before, residual)
    idle = (residual == 0) & jnp.stack([~dual.multiplier.any() for dual in duals])
    following, is_over = current.after(extra["value"] - objective, rounds.norm(grads), residual, refused, idle)

    loss = jnp.where(refused, jnp.asarray(extra_args["value"], float), objective - term)
    sound = all_finite((extra["value"], grads))
    seen = absent_unless(sound, duals, select(refused, before, after))
    held, _ = observe(current.held(duals, is_over), seen, loss=loss)
    return (
        select(refused, optax.tree.zeros_like(steps), steps),
        SearchState(following, _paused(inner_state, term, push, refused)),
        structure.unflatten([moved.replace(method=dual.method) for moved, dual in zip(held, duals, strict=True)]),
        sound,
    )


def _search_of(state: optax.OptState) -> Any:
    return nodes(state, LINE_SEARCHES)[0][1]


def _undiscouraged(state: optax.OptState, last_rate: Array, start: Array, term: Array) -> optax.OptState:
    """A search that saw only rounding error keeps its rate, which would else be 0 by the time that λ moves."""

    def search(node: Any) -> Any:
        blind = abs(node.value.astype(float) - start) <= ROUNDING * jnp.finfo(node.value.dtype).eps * size
        return node._replace(learning_rate=jnp.where(blind, last_rate, node.learning_rate))

    size = abs(start) + abs(term)
    return edit_nodes(state, LINE_SEARCHES, search)


def _paused(state: optax.OptState, term: Array, push: PyTree, refused: Array) -> optax.OptState:
    """Without the penalty at the new point. After a refused step, without anything that was learnt on the way."""

    def search(node: Any) -> Any:
        grad = None if node.grad is None else jax.tree.map(lambda g, p: g - p.astype(g.dtype), node.grad, push)
        return node._replace(value=jnp.where(refused, jnp.inf, node.value - term.astype(node.value.dtype)), grad=grad)

    def memory(node: optax.ScaleByLBFGSState) -> optax.ScaleByLBFGSState:
        blank = optax.tree.zeros_like(node)._replace(count=node.count, params=node.params)
        return select(refused, blank, node._replace(updates=pushed(node.updates, optax.tree.scale(-1, push))))

    return edit_nodes(edit_nodes(state, LINE_SEARCHES, search), optax.ScaleByLBFGSState, memory)


def _resumed(state: optax.OptState, params: PyTree, push: PyTree, grads: PyTree) -> optax.OptState:
    """With the present penalty. With no move, L-BFGS would take any change of gradient for infinite curvature."""

    def memory(node: optax.ScaleByLBFGSState) -> optax.ScaleByLBFGSState:
        still = jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, params, node.params))).all()
        return node._replace(updates=select(still, grads, pushed(node.updates, push)))

    return edit_nodes(state, optax.ScaleByLBFGSState, memory)
