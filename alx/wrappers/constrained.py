"""`constrained`: multipliers carried inside an Optax optimizer's state."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import contrib

from alx import _trees, _wrappers
from alx._numerics import plus
from alx._replicas import AxisName
from alx._trees import PyTree, edit_nodes, nodes
from alx.multipliers.gradients import differentiate
from alx.multipliers.sides import excess_over
from alx.multipliers.state import DualState, pair_up, with_bound, with_method
from alx.multipliers.update import Batch, observe_batch
from alx.wrappers import line_search
from alx.wrappers.objective import Penalty, penalised, plus_penalty, without_own

# Optimizers are recognised by the types of their states. Each of these is refused, with this reason.
REFUSED_WITHOUT_SEARCH = {
    optax.ScaleByLBFGSState: (
        "is L-BFGS with no line search, which would take the moves of λ for curvature. "
        "Leave linesearch at its default, as in optax.lbfgs()."
    )
}
REFUSED_WITH_REPLICAS = {
    _wrappers.LINE_SEARCHES: (
        "has a line search, which takes gradients of its own and would not average them over axis_name. "
        "Leave axis_name out, and shard the batch under jit."
    )
}


@_wrappers.AddsGradient.register
class ConstrainedState(NamedTuple):
    """The state of `constrained`.

    Attributes:
        duals: The dual states, in the structure given.
        skipped: Steps skipped because a constraint or a gradient was not finite.
        inner_state: The inner optimizer's state. With a line search, that is at `inner_state.inner_state`,
            beside the outer iteration in progress, `inner_state.round`.
    """

    duals: PyTree
    skipped: Array
    inner_state: optax.OptState


def constrained(
    optimizer: optax.GradientTransformation,
    constraint_fn: Callable[..., PyTree],
    duals: PyTree,
    *,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """`penalty` and `observe` as an Optax wrapper, for loops that only know an optimizer.

    Each update differentiates the penalty, adds that to the gradient, runs `optimizer` and observes the
    violation, with the same readings of the gradients as `value_and_grad` takes. This costs a forward and a
    backward pass of `constraint_fn`. When the constraint or a gradient is not finite, the update is zero, the
    state is kept and the skip is counted.

    `update` needs `params`. It reads `constraint_args=`, `value=` or `loss=`, and `num_examples=`, and passes
    extra arguments on. Give `value`, `grad`, `value_fn`, `obj_fn` and `grad_fn` of the loss alone: it adds the
    penalty to them. A method with no cadence updates at every step.

    Around L-BFGS or a line search, the method of multipliers takes the place of each state's method, so that λ
    stays fixed while the optimizer searches. docs/scientific.md has the rule, and what is refused.

    Args:
        optimizer: The optimizer of the parameters. It may be `projected`.
        constraint_fn: `constraint_fn(params, *constraint_args)` returns what `penalty` takes.
        duals: A `DualState`, or any pytree of them. Every update uses the bounds and methods given here, even on a
            restored state. To change one, build the wrapper again, as `optax.inject_hyperparams` does.
        axis_name: The replica axis. The gradient given to `update` must already be averaged over it.

    Example:
        >>> dual = alx.at_most(1.0, multiplier_init=2.0, method=alx.methods.pid())
        >>> tx = alx.constrained(optax.sgd(0.5), jnp.sum, dual)
        >>> params = jnp.ones(2)
        >>> updates, opt_state = tx.update(jnp.zeros(2), tx.init(params), params)
        >>> updates.tolist()
        [-1.0, -1.0]
    """
    inner = _wrappers.inner_optimizer(optimizer)
    _wrappers.check_function("constraint_fn", constraint_fn)
    entries, structure = pair_up(duals, None, "duals")
    given = [dual for _, dual, _ in entries]
    if any(dual.is_rounded for dual in given):
        raise TypeError(
            "A bound has a 16-bit type, in which 0.999 may have become 1. Give it in float32. optax.inject_hyperparams "
            "casts it to the parameters' type unless you pass hyperparam_dtype=jnp.float32."
        )

    def init(params: PyTree) -> ConstrainedState:
        first = [dataclasses.replace(_trees.copy(dual), is_wrapped=True) for dual in given]
        inner_state = inner.init(params)
        searches = bool(nodes(inner_state, _wrappers.LINE_SEARCHES))
        refused: dict[Any, str] = {} if axis_name is None else REFUSED_WITH_REPLICAS
        _wrappers.refuse(inner_state, refused if searches else REFUSED_WITHOUT_SEARCH, "constrained")
        if searches:
            inner_state = line_search.initial_state(inner_state, params, len(first))
        return ConstrainedState(structure.unflatten(first), jnp.zeros((), jnp.int32), inner_state)

    def update(
        updates: PyTree, state: ConstrainedState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ConstrainedState]:
        args = _wrappers.constraint_args(params, extra_args)
        duals = structure.unflatten(map(_with_settings, structure.flatten_up_to(state.duals), given))
        penalty = Penalty(duals, lambda point: _wrappers.call(constraint_fn, point, args), axis_name)
        step = line_search.step if isinstance(state.inner_state, line_search.SearchState) else _step
        steps, inner_state, duals, is_finite = step(inner, updates, state.inner_state, params, penalty, extra_args)
        if _trees.paths(duals) == _trees.paths(state.duals):
            # A wrapper that is built at every step has new function objects each time. jit and scan would take the
            # state for one of another type, so it keeps the static part that it came with.
            duals = jax.tree.unflatten(jax.tree.structure(state.duals), jax.tree.leaves(duals))
        return _trees.select(is_finite, steps, optax.tree.zeros_like(steps)), ConstrainedState(
            duals, plus(state.skipped, ~is_finite), _trees.select(is_finite, inner_state, state.inner_state)
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _with_settings(dual: DualState, given: DualState) -> DualState:
    """The running state, with the bound and the method that the wrapper was built with."""
    if not dual.is_wrapped:
        raise ValueError(
            "opt_state.duals was given another bound or method, but constrained uses those that it was built with. "
            "Build it again with the new ones, and go on with opt_state as it was."
        )
    if (dual.kind, dual.shape) != (given.kind, given.shape):
        raise ValueError(
            f"constrained was built with {given.kind} of shape {given.shape}, but opt_state has {dual.kind} of shape "
            f"{dual.shape}. Call init again; or, outside pmap, take one replica's copy of the state."
        )
    return with_method(with_bound(dual, given.stored_bound, given.schedules), given.method)


def _step(
    inner: optax.GradientTransformationExtraArgs,
    updates: PyTree,
    state: optax.OptState,
    params: PyTree,
    penalty: Penalty,
    extra_args: dict[str, Any],
) -> tuple[PyTree, optax.OptState, PyTree, Array]:
    """The step, the optimizer's next state, the next duals, and whether the penalty and the gradient were finite."""
    duals, values_at, axis_name = penalty
    trained = params.fast if isinstance(params, optax.LookaheadParams) else params
    found = differentiate(
        lambda point: (jnp.zeros(()), values_at(point), None),
        jax.tree.map(_trainable, trained, updates),
        duals,
        axis_name,
        functools.partial(plus_penalty, updates),
    )
    is_finite = _trees.all_finite((found.penalty, found.grads))

    # On some steps SAM holds the parameters at a perturbed point. The bound is not about that point.
    sams = [sam for _, sam in nodes(state, contrib.SAMState)]
    use_batch = is_finite & jnp.array([sam.steps_since_sync == 0 for sam in sams], bool).all()
    batch = Batch.of(extra_args.get("num_examples", 1), False, extra_args.get("value", extra_args.get("loss")))
    duals, _ = observe_batch(
        duals, found.violations, batch, found.readings, axis_name=axis_name, fallback_cadence=1, use_batch=use_batch
    )

    extra = penalised(without_own(extra_args) if sams else extra_args, penalty, found.penalty, found.grads)
    steps, state = inner.update(found.grads, _without_false_plateau(state, duals), params, **extra)
    return steps, state, duals, is_finite


def _trainable(leaf: Array, gradient: Array) -> Array:
    """An integer that came with a float gradient is a parameter. Other integers are constants."""
    return jnp.asarray(leaf, float) if _trees.is_inexact(gradient) and not _trees.is_inexact(leaf) else leaf


def _without_false_plateau(state: optax.OptState, duals: PyTree) -> optax.OptState:
    """Keep `reduce_on_plateau` from counting until every constraint has settled. The objective rises while λ does."""

    def restarted(node: contrib.ReduceLROnPlateauState) -> contrib.ReduceLROnPlateauState:
        settled = jnp.stack([_has_settled(dual) for _, dual in nodes(duals, DualState)]).all()
        return node._replace(best_value=jnp.where(settled, node.best_value, jnp.inf))

    return edit_nodes(state, contrib.ReduceLROnPlateauState, restarted)


def _has_settled(dual: DualState) -> Array:
    """Whether each element is slack with no λ, or as near its bound as its noise can tell."""
    history = dual.history
    excess = excess_over(dual.kind, dual.bound, history.level, history.level)
    return jnp.all(jnp.where(dual.multiplier == 0, excess, abs(excess)) <= history.roughness)
