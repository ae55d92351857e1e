"""`constrained`: multipliers carried inside an Optax optimizer's state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from alx import _replicas, _trees, _wrappers
from alx._numerics import plus
from alx._replicas import AxisName
from alx._trees import PyTree
from alx.multipliers.gradients import differentiate
from alx.multipliers.measurement import Measurement
from alx.multipliers.observation import observe
from alx.multipliers.pooling import weights_of
from alx.multipliers.settings import Settings
from alx.multipliers.state import DualState, pair_up, rule_of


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
    violation, with the same readings of the gradients as `value_and_grad` takes. This costs a forward and a
    backward pass of `constraint_fn`. When the constraint or a gradient
    is not finite, the update is zero, the state is kept and the skip is counted.

    `update` needs `params`. It reads `constraint_args=`, `value=` or `loss=`, and `num_examples=`, and passes
    every extra argument on. A method with no cadence updates at every step.

    Args:
        optimizer: The optimizer of the parameters. It may be `projected`.
        constraint_fn: `constraint_fn(params, *constraint_args)` returns what `penalty` takes.
        duals: A `DualState`, or any pytree of them. If the wrapper is built again with another bound or setting,
            as `optax.inject_hyperparams` does, the run goes on under that.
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
    given = [Settings.of(_with_cadence(dual)) for _, dual, _ in entries]

    def init(params: PyTree) -> ConstrainedState:
        first = [settings.stamped(_with_cadence(dual)) for settings, (_, dual, _) in zip(given, entries, strict=True)]
        return ConstrainedState(structure.unflatten(first), jnp.zeros((), jnp.int32), inner.init(params))

    def update(
        updates: PyTree, state: ConstrainedState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ConstrainedState]:
        args = _wrappers.constraint_args(params, extra_args)
        held = zip(given, structure.flatten_up_to(state.duals), strict=True)
        duals = structure.unflatten([settings.adopted_if_new(dual) for settings, dual in held])

        def evaluate(point: PyTree) -> tuple[Array, PyTree, None]:
            return jnp.zeros(()), _wrappers.call(constraint_fn, point, args), None

        def with_loss(push: PyTree, share: Array) -> PyTree:
            return jax.tree.map(functools.partial(_added, share), updates, push)

        point = jax.tree.map(_trainable, params, updates)
        _, penalty, _, grads, violations, reading = differentiate(evaluate, point, duals, axis_name, with_loss)
        sound = _trees.all_finite((penalty, grads))
        steps, inner_state = inner.update(grads, state.inner_state, params, **extra_args)
        duals, _ = observe(
            duals,
            structure.unflatten([_absent_unless(sound, v, axis_name) for v in structure.flatten_up_to(violations)]),
            num_examples=extra_args.get("num_examples", 1),
            loss=extra_args.get("value", extra_args.get("loss")),
            reading=jax.tree.map(lambda x: jnp.where(sound, x, jnp.zeros_like(x)), reading),
            axis_name=axis_name,
        )
        return _trees.select(sound, steps, optax.tree.zeros_like(steps)), ConstrainedState(
            duals, plus(state.skipped, ~sound), _trees.select(sound, inner_state, state.inner_state)
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _with_cadence(dual: DualState) -> DualState:
    return dual if rule_of(dual).update_examples > 0 else dual.replace(method=dual.method.replace(update_examples=1))


def _trainable(leaf: Any, gradient: Any) -> Any:
    """Integers that came with a float gradient are parameters. Other integers are constants."""
    return jnp.asarray(leaf, float) if _trees.is_inexact(gradient) and not _trees.is_inexact(leaf) else leaf


def _added(share: Array, gradient: Any, push: Any) -> Array:
    """Optax descends along the conjugate of what JAX calls the gradient of a complex parameter."""
    push = push.conj() if _trees.is_inexact(push) else jnp.zeros(push.shape)
    if jnp.result_type(gradient) == jax.dtypes.float0:
        return push
    gradient = jnp.asarray(gradient, None if _trees.is_inexact(gradient) else float)
    return share.astype(gradient.dtype) * gradient + push.astype(gradient.dtype)


def _absent_unless(sound: Array, violation: Any, axis_name: AxisName) -> Measurement:
    """Skipping by a weight of 0 spares a pass over a large state."""
    if not isinstance(violation, Measurement):
        violation = Measurement(violation, pooled_over=_replicas.axes(axis_name))
    if violation.index is not None and violation.weight is None:
        return violation.replace(value=jnp.where(sound, violation.value, jnp.nan))
    return violation.replace(weight=jnp.where(sound, weights_of(violation), 0))
