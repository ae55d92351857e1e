"""`constrained`: multipliers carried inside an Optax optimizer's state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from alx import _replicas, _trees, _wrappers
from alx._replicas import AxisName
from alx._trees import PyTree
from alx.multipliers.measurement import Measurement
from alx.multipliers.observation import observe
from alx.multipliers.penalties import penalty
from alx.multipliers.pooling import weights_of
from alx.multipliers.state import DualState, pair_up


@_wrappers.AddsGradient.register
class ConstrainedState(NamedTuple):
    """The state of `constrained`.

    Attributes:
        duals: The dual states, in the structure given.
        skipped: Steps skipped because a constraint or a gradient was not finite.
        inner_state: The inner optimizer's state.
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
    violation. This costs a forward and a backward pass of `constraint_fn`. When the constraint or a gradient
    is not finite, the update is zero, the state is kept and the skip is counted.

    `update` needs `params`. It reads `constraint_args=`, `value=` or `loss=`, and `num_examples=`, and passes
    every extra argument on. A method with no cadence updates at every step.

    Args:
        optimizer: The optimizer of the parameters. It may be `projected`.
        constraint_fn: `constraint_fn(params, *constraint_args)` returns what `penalty` takes.
        duals: A `DualState`, or any pytree of them.
        axis_name: The replica axis. The gradient given to `update` must already be averaged over it.

    Example:
        >>> tx = alx.constrained(optax.sgd(0.5), jnp.sum, alx.at_most(1.0, multiplier_init=2.0))
        >>> params = jnp.ones(2)
        >>> updates, opt_state = tx.update(jnp.zeros(2), tx.init(params), params)
        >>> updates.tolist()
        [-1.0, -1.0]
    """
    inner = _wrappers.inner_optimizer(optimizer)
    _wrappers.check_function("constraint_fn", constraint_fn)
    entries, structure = pair_up(duals, None, "duals")
    initial = structure.unflatten([_with_cadence(dual) for _, dual, _ in entries])

    def init(params: PyTree) -> ConstrainedState:
        return ConstrainedState(_trees.copy(initial), jnp.zeros((), jnp.int32), inner.init(params))

    def update(
        updates: PyTree, state: ConstrainedState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ConstrainedState]:
        args = _wrappers.constraint_args(params, extra_args)

        point = jax.tree.map(_trainable, params, updates)

        def term(point: PyTree) -> tuple[Array, PyTree]:
            return penalty(state.duals, _wrappers.call(constraint_fn, point, args), axis_name=axis_name)

        (value, violations), push = jax.value_and_grad(term, has_aux=True, allow_int=True)(point)
        push = jax.tree.map(lambda leaf: leaf if _trees.is_inexact(leaf) else jnp.zeros(leaf.shape), push)
        updates = jax.tree.map(_added, updates, _replicas.mean(push, axis_name))
        sound = _trees.all_finite((value, updates))
        updates, inner_state = inner.update(updates, state.inner_state, params, **extra_args)
        duals, _ = observe(
            state.duals,
            structure.unflatten([_absent_unless(sound, v, axis_name) for v in structure.flatten_up_to(violations)]),
            num_examples=extra_args.get("num_examples", 1),
            loss=extra_args.get("value", extra_args.get("loss")),
            axis_name=axis_name,
        )
        return _trees.select(sound, updates, optax.tree.zeros_like(updates)), ConstrainedState(
            duals,
            state.skipped + jnp.where(sound, 0, 1),
            _trees.select(sound, inner_state, state.inner_state),
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _with_cadence(dual: DualState) -> DualState:
    return dual.replace(method=dual.method.replace(update_examples=max(dual.method.update_examples, 1)))


def _trainable(leaf: Any, gradient: Any) -> Any:
    """Integers that came with a float gradient are parameters. Other integers are constants."""
    return leaf * 1.0 if _trees.is_inexact(gradient) and not _trees.is_inexact(leaf) else leaf


def _added(gradient: Any, push: Any) -> Array:
    if jnp.result_type(gradient) == jax.dtypes.float0:
        return push
    return gradient + push.astype(jnp.result_type(gradient, 1.0))


def _absent_unless(sound: Array, violation: Any, axis_name: AxisName) -> Measurement:
    """Skipping by a weight of 0 spares a pass over a large state."""
    if not isinstance(violation, Measurement):
        violation = Measurement(violation, pooled_over=_replicas.axes(axis_name))
    if violation.index is not None and violation.weight is None:
        return violation.replace(value=jnp.where(sound, violation.value, jnp.nan))
    return violation.replace(weight=jnp.where(sound, weights_of(violation), 0))
