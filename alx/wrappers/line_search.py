"""One step of `constrained` around an optimizer that has a line search, such as L-BFGS.

The optimizer caches the objective's value and gradient between steps, but the penalty changes whenever λ or the bound
does. So the penalty is subtracted from the cache after each step, and the present penalty is added before the next.
`optax.value_and_grad_from_state` then returns the loss alone, and L-BFGS always compares gradients of one objective.
"""

import functools
import inspect
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from alx._trees import PyTree, all_finite, edit_nodes, nodes, select
from alx._wrappers import LINE_SEARCHES
from alx.multipliers.state import DualState, pair_up, with_multiplier
from alx.multipliers.update import Batch, observe_batch
from alx.wrappers.method_of_multipliers import OuterIteration, norm, residuals, with_estimated_rho
from alx.wrappers.objective import Penalty, penalised, plus_penalty, without_own

ROUNDING = 4  # Two evaluations of one objective may differ by this many machine epsilons.


class SearchState(struct.PyTreeNode):
    """The outer iteration in progress, and the optimizer's own state."""

    round: OuterIteration
    inner_state: optax.OptState


def initial_state(inner_state: optax.OptState, params: PyTree, states: int) -> SearchState:
    """The state around an optimizer's own. The optimizer's caches must have the structure of the parameters."""
    caches = [node.params for _, node in nodes(inner_state, optax.ScaleByLBFGSState)]
    caches += [node.grad for _, node in nodes(inner_state, LINE_SEARCHES) if node.grad is not None]
    if any(_layout(cache) != _layout(params) for cache in caches):
        raise ValueError(
            "optimizer has L-BFGS or a line search inside optax.masked, optax.partition or optax.flatten, where "
            "constrained cannot add the penalty to its memory. Give it the parameters as they are. To freeze some, "
            "leave them out of params and close over them."
        )
    return SearchState(OuterIteration.first(states), inner_state)


def _layout(tree: PyTree) -> tuple[Any, list[tuple[int, ...]]]:
    return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


def step(
    inner: optax.GradientTransformationExtraArgs,
    updates: PyTree,
    state: SearchState,
    params: PyTree,
    given: Penalty,
    extra_args: dict[str, Any],
) -> tuple[PyTree, SearchState, PyTree, Array]:
    """The step, the next state, the next duals, and whether the objective and its gradient were finite at `params`."""
    if any(extra_args.get(name) is None for name in ("value", "value_fn")):
        raise TypeError(
            "optimizer has a line search, which needs the loss: "
            "call update(grads, opt_state, params, value=loss, grad=grads, value_fn=loss_fn)."
        )
    entries, structure = pair_up(given.duals, None, "duals")
    duals = [dual for _, dual, _ in entries]

    def values_at(point: PyTree) -> list[PyTree]:
        return [value for _, _, value in pair_up(given.duals, given.values_at(point), "constraint_value")[0]]

    # A line search passes `value_fn` those extra arguments that its signature names.
    named = inspect.signature(extra_args["value_fn"]).parameters
    passed = {name: extra_args[name] for name in named if name in extra_args}
    loss_at = functools.partial(extra_args["value_fn"], **passed)
    outer = with_estimated_rho(state.round, duals, loss_at, values_at, params, updates)
    penalty = Penalty(outer.augmented(duals), values_at)

    # The optimizer takes a step on the loss plus the penalty.
    term, before, gradient = penalty.with_gradient(params)
    grads = plus_penalty(updates, gradient)
    extra = penalised(without_own(extra_args), penalty, term, grads) | passed
    steps, inner_state = inner.update(grads, _with_penalty(state.inner_state, params, gradient, grads), params, **extra)
    objective = _search_of(inner_state).value.astype(float)
    inner_state = _with_usable_rate(inner_state, _search_of(state.inner_state).learning_rate, extra["value"], term)

    # The step is rejected if its end is not finite or is far outside.
    term, after, gradient = penalty.with_gradient(optax.apply_updates(params, steps))
    residual_before, residual = (residuals(penalty.duals, seen) for seen in (before, after))
    rejected = ~all_finite((steps, objective, term, gradient)) | outer.runs_away(residual_before, residual)
    residual = jnp.where(rejected, residual_before, residual)
    idle = (residual == 0) & jnp.stack([~dual.multiplier.any() for dual in duals])
    following, is_over = outer.after(extra["value"] - objective, norm(grads), term, residual, rejected, idle)

    # Every step is observed, for the report, but λ moves only at the end of an outer iteration.
    batch = Batch.of(1, False, jnp.where(rejected, jnp.asarray(extra_args["value"], float), objective - term))
    is_finite = all_finite((extra["value"], grads))
    moved, _ = observe_batch(
        outer.augmented(duals, is_over), select(rejected, before, after), batch, use_batch=is_finite
    )
    return (
        select(rejected, optax.tree.zeros_like(steps), steps),
        SearchState(following, _without_penalty(inner_state, term, gradient, rejected)),
        structure.unflatten(map(_with_own_method, moved, duals)),
        is_finite,
    )


def _with_own_method(moved: DualState, own: DualState) -> DualState:
    """The moved state with its own method back, ready to go on from the new λ under another optimizer."""
    state = replace(moved, method=own.method, memory=own.memory, shared_memory=own.shared_memory)
    return with_multiplier(replace(state, side_multiplier=own.side_multiplier), moved.side_multiplier)


def _search_of(state: optax.OptState) -> Any:
    return nodes(state, LINE_SEARCHES)[0][1]


def _with_usable_rate(state: optax.OptState, last_rate: Array, start: Array, term: Array) -> optax.OptState:
    """A search that saw only rounding error keeps its last step size, which would else shrink to 0 before λ moves."""

    def search(node: Any) -> Any:
        rounding = ROUNDING * jnp.finfo(node.value.dtype).eps * (abs(start) + abs(term))
        saw_nothing = abs(node.value.astype(float) - start) <= rounding
        return node._replace(learning_rate=jnp.where(saw_nothing, last_rate, node.learning_rate))

    return edit_nodes(state, LINE_SEARCHES, search)


def _without_penalty(state: optax.OptState, term: Array, gradient: PyTree, rejected: Array) -> optax.OptState:
    """Subtract the penalty and its gradient from the caches. After a rejected step, empty the caches instead."""

    def search(node: Any) -> Any:
        grad = None if node.grad is None else jax.tree.map(lambda g, p: g - p.astype(g.dtype), node.grad, gradient)
        return node._replace(value=jnp.where(rejected, jnp.inf, node.value - term.astype(node.value.dtype)), grad=grad)

    def memory(node: optax.ScaleByLBFGSState) -> optax.ScaleByLBFGSState:
        empty = optax.tree.zeros_like(node)._replace(count=node.count, params=node.params)
        of_loss = plus_penalty(node.updates, optax.tree.scale(-1, gradient))
        return select(rejected, empty, node._replace(updates=of_loss))

    return edit_nodes(edit_nodes(state, LINE_SEARCHES, search), optax.ScaleByLBFGSState, memory)


def _with_penalty(state: optax.OptState, params: PyTree, gradient: PyTree, grads: PyTree) -> optax.OptState:
    """Add the penalty's gradient to the last gradient that L-BFGS remembers.

    If the parameters have not moved, that becomes `grads` exactly. Any difference would look like infinite curvature.
    """

    def memory(node: optax.ScaleByLBFGSState) -> optax.ScaleByLBFGSState:
        has_not_moved = jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, params, node.params))).all()
        return node._replace(updates=select(has_not_moved, grads, plus_penalty(node.updates, gradient)))

    return edit_nodes(state, optax.ScaleByLBFGSState, memory)
