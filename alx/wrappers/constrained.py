"""`constrained`: multipliers carried inside an Optax optimizer's state, with or without a line search."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from optax import contrib

from alx import _arrays, _replicas, _wrappers
from alx._arrays import PyTree, all_finite, edit_nodes, nodes, norm, paths, plus, select
from alx._replicas import AxisName
from alx._wrappers import LINE_SEARCHES, ConstrainedState
from alx.multipliers.gradients import differentiate
from alx.multipliers.penalty import penalty as penalty_of
from alx.multipliers.sides import excess_over
from alx.multipliers.state import DualState, pair_up, with_bound, with_method, with_multiplier
from alx.multipliers.update import Batch, observe_batch
from alx.wrappers.method_of_multipliers import OuterIteration, residuals, with_estimated_rho


class SearchState(struct.PyTreeNode):
    """The outer iteration in progress, and the optimizer's own state."""

    round: OuterIteration
    inner_state: optax.OptState


class Penalty(NamedTuple):
    """The penalty as a function of the parameters, with λ fixed."""

    duals: PyTree
    values_at: Callable[[PyTree], PyTree]
    axis_name: AxisName = None

    def at(self, params: PyTree) -> tuple[Array, PyTree]:
        """The penalty and the violations."""
        return penalty_of(self.duals, self.values_at(params), axis_name=self.axis_name)

    def with_gradient(self, params: PyTree) -> tuple[Array, PyTree, PyTree]:
        """The penalty, the violations and the gradient."""
        (term, violations), gradient = jax.value_and_grad(self.at, has_aux=True, allow_int=True)(params)
        return term, violations, _replicas.mean_gradient(gradient, self.axis_name)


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
    _wrappers.check_functions(constraint_fn=constraint_fn)
    entries, structure = pair_up(duals, None, "duals")
    given = [dual for _, dual, _ in entries]
    if any(dual.is_rounded for dual in given):
        raise TypeError(
            "A bound has a 16-bit type, in which 0.999 may have become 1. Give it in float32. optax.inject_hyperparams "
            "casts it to the parameters' type unless you pass hyperparam_dtype=jnp.float32."
        )

    def init(params: PyTree) -> ConstrainedState:
        first = [replace(_arrays.copy(dual), is_wrapped=True) for dual in given]
        inner_state = inner.init(params)
        _wrappers.refuse_private(inner_state, "constrained")
        if nodes(inner_state, LINE_SEARCHES):
            inner_state = _initial_search(inner_state, params, len(first), axis_name)
        elif nodes(inner_state, optax.ScaleByLBFGSState):
            raise ValueError(
                "optimizer is L-BFGS with no line search, which would take the moves of λ for curvature. "
                "Leave linesearch at its default, as in optax.lbfgs()."
            )
        return ConstrainedState(structure.unflatten(first), jnp.zeros((), jnp.int32), inner_state)

    def update(
        updates: PyTree, state: ConstrainedState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ConstrainedState]:
        args = _wrappers.constraint_args(params, extra_args)
        duals = structure.unflatten(map(_with_settings, structure.flatten_up_to(state.duals), given))
        penalty = Penalty(duals, lambda point: constraint_fn(point, *args), axis_name)
        step = _search_step if isinstance(state.inner_state, SearchState) else _step
        steps, inner_state, duals, is_finite = step(inner, updates, state.inner_state, params, penalty, extra_args)
        if paths(duals) == paths(state.duals):
            # A wrapper that is built at every step has new function objects each time. jit and scan would take the
            # state for one of another type, so it keeps the static part that it came with.
            duals = jax.tree.unflatten(jax.tree.structure(state.duals), jax.tree.leaves(duals))
        return select(is_finite, steps, optax.tree.zeros_like(steps)), ConstrainedState(
            duals, plus(state.skipped, ~is_finite), select(is_finite, inner_state, state.inner_state)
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
        functools.partial(_plus_penalty, updates),
    )
    is_finite = all_finite((found.penalty, found.grads))

    # On some steps SAM holds the parameters at a perturbed point. The bound is not about that point.
    sams = [sam for _, sam in nodes(state, contrib.SAMState)]
    use_batch = is_finite & jnp.array([sam.steps_since_sync == 0 for sam in sams], bool).all()
    batch = Batch.of(extra_args.get("num_examples", 1), False, extra_args.get("value", extra_args.get("loss")))
    duals, _ = observe_batch(
        duals, found.violations, batch, found.readings, axis_name=axis_name, fallback_cadence=1, use_batch=use_batch
    )

    extra = _penalised(_without_own(extra_args) if sams else extra_args, penalty, found.penalty, found.grads)
    steps, state = inner.update(found.grads, _without_false_plateau(state, duals), params, **extra)
    return steps, state, duals, is_finite


def _trainable(leaf: Array, gradient: Array) -> Array:
    """An integer that came with a float gradient is a parameter. Other integers are constants."""
    return jnp.asarray(leaf, float) if _arrays.is_inexact(gradient) and not _arrays.is_inexact(leaf) else leaf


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


def _plus_penalty(gradient: PyTree, penalty_gradient: PyTree, weight: Array | float = 1.0) -> PyTree:
    """weight·gradient + penalty_gradient, in the dtypes of `gradient`.

    `gradient` follows Optax, and `penalty_gradient` JAX. For a complex parameter, each is the other's conjugate.
    """

    def add(gradient: Array, other: Array) -> Array:
        other = other.conj() if _arrays.is_inexact(other) else jnp.zeros(other.shape)
        if jnp.result_type(gradient) == jax.dtypes.float0:
            return other
        gradient = jnp.asarray(gradient, None if _arrays.is_inexact(gradient) else float)
        return jnp.asarray(weight, gradient.dtype) * gradient + other.astype(gradient.dtype)

    return jax.tree.map(add, gradient, penalty_gradient)


def _penalised(extra_args: dict[str, Any], fixed: Penalty, term: Array, grads: PyTree) -> dict[str, Any]:
    """The extra arguments of `update`, with the penalty in each that stands for the objective.

    `term` is the penalty at the present parameters, and `grads` the gradient with the penalty's in it.
    """

    def of_value(function: Callable[..., Array]) -> Callable[..., Array]:
        @functools.wraps(function)  # A line search reads the signature.
        def objective(params: PyTree, *args: Any, **kwargs: Any) -> Array:
            return jnp.asarray(function(params, *args, **kwargs), term.dtype) + fixed.at(params)[0]

        return objective

    forms: dict[str, Callable[[Any], Any]] = {
        "value": lambda value: jnp.asarray(value, term.dtype) + term,
        "grad": lambda _: grads,
        "value_fn": of_value,
        "obj_fn": of_value,
        "grad_fn": lambda grad_fn: lambda x, *args: _plus_penalty(grad_fn(x, *args), fixed.with_gradient(x)[2]),
    }
    return extra_args | {
        name: form(extra_args[name]) for name, form in forms.items() if extra_args.get(name) is not None
    }


def _without_own(extra_args: dict[str, Any]) -> dict[str, Any]:
    """The extra arguments without those of `constrained`, for an optimizer that refuses any that it does not know."""
    own = ("constraint_args", "num_examples", "loss")
    return {name: given for name, given in extra_args.items() if name not in own}


def _initial_search(inner_state: optax.OptState, params: PyTree, states: int, axis_name: AxisName) -> SearchState:
    """The state around an optimizer's own. The optimizer's caches must have the structure of the parameters."""
    if axis_name is not None:
        raise ValueError(
            "optimizer has a line search, which takes gradients of its own and would not average them over axis_name. "
            "Leave axis_name out, and shard the batch under jit."
        )
    caches = [node.params for _, node in nodes(inner_state, optax.ScaleByLBFGSState)]
    caches += [node.grad for _, node in nodes(inner_state, LINE_SEARCHES) if node.grad is not None]
    if any(paths(cache) != paths(params) for cache in caches):
        raise ValueError(
            "optimizer has L-BFGS or a line search inside optax.masked, optax.partition or optax.flatten, where "
            "constrained cannot add the penalty to its memory. Give it the parameters as they are. To freeze some, "
            "leave them out of params and close over them."
        )
    return SearchState(OuterIteration.first(states), inner_state)


def _search_step(
    inner: optax.GradientTransformationExtraArgs,
    updates: PyTree,
    state: SearchState,
    params: PyTree,
    given: Penalty,
    extra_args: dict[str, Any],
) -> tuple[PyTree, SearchState, PyTree, Array]:
    """The step, the next state, the next duals, and whether the objective and its gradient were finite at `params`.

    The optimizer caches the objective's value and gradient between steps, but the penalty changes whenever λ or the
    bound does. So the penalty is subtracted from the cache after each step, and the present one added before the next.
    `optax.value_and_grad_from_state` then returns the loss alone, and L-BFGS compares gradients of one objective.
    """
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
    grads = _plus_penalty(updates, gradient)
    extra = _penalised(_without_own(extra_args), penalty, term, grads) | passed
    steps, inner_state = inner.update(grads, _with_penalty(state.inner_state, params, gradient, grads), params, **extra)
    objective = nodes(inner_state, LINE_SEARCHES)[0][1].value.astype(float)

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
        SearchState(following, _without_penalty(inner_state, term, gradient, rejected, is_over)),
        structure.unflatten(map(_with_own_method, moved, duals)),
        is_finite,
    )


def _with_own_method(moved: DualState, own: DualState) -> DualState:
    """The moved state with its own method back, ready to go on from the new λ under another optimizer."""
    state = replace(moved, method=own.method, memory=own.memory, shared_memory=own.shared_memory)
    return with_multiplier(replace(state, side_multiplier=own.side_multiplier), moved.side_multiplier)


def _without_penalty(
    state: optax.OptState, term: Array, gradient: PyTree, rejected: Array, is_over: Array
) -> optax.OptState:
    """Subtract the penalty and its gradient from the caches. After a rejected step, empty the caches instead."""

    def search(node: Any) -> Any:
        grad = None if node.grad is None else jax.tree.map(lambda g, p: g - p.astype(g.dtype), node.grad, gradient)
        value = jnp.where(rejected, jnp.inf, node.value - term.astype(node.value.dtype))
        # A search that has stalled shrinks its step size toward 0. The next outer iteration must not inherit that.
        return node._replace(value=value, grad=grad, learning_rate=jnp.where(is_over, 1, node.learning_rate))

    def memory(node: optax.ScaleByLBFGSState) -> optax.ScaleByLBFGSState:
        empty = optax.tree.zeros_like(node)._replace(count=node.count, params=node.params)
        of_loss = _plus_penalty(node.updates, optax.tree.scale(-1, gradient))
        return select(rejected, empty, node._replace(updates=of_loss))

    return edit_nodes(edit_nodes(state, LINE_SEARCHES, search), optax.ScaleByLBFGSState, memory)


def _with_penalty(state: optax.OptState, params: PyTree, gradient: PyTree, grads: PyTree) -> optax.OptState:
    """Add the penalty's gradient to the last gradient that L-BFGS remembers.

    If the parameters have not moved, that becomes `grads` exactly. Any difference would look like infinite curvature.
    """

    def memory(node: optax.ScaleByLBFGSState) -> optax.ScaleByLBFGSState:
        has_not_moved = jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, params, node.params))).all()
        return node._replace(updates=select(has_not_moved, grads, _plus_penalty(node.updates, gradient)))

    return edit_nodes(state, optax.ScaleByLBFGSState, memory)
