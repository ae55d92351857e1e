"""`constrained`: multipliers carried inside an Optax optimizer's state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from alx import _trees, _wrappers
from alx._numerics import plus
from alx._replicas import AxisName
from alx._trees import PyTree
from alx.multipliers.gradients import differentiate
from alx.multipliers.state import DualState, pair_up, rule_of
from alx.multipliers.update import observe
from alx.wrappers import optimizers, searching
from alx.wrappers.objective import Penalty, absent_unless, penalised, pushed
from alx.wrappers.rounds import Round
from alx.wrappers.settings import Settings


@_wrappers.AddsGradient.register
class ConstrainedState(NamedTuple):
    """The state of `constrained`.

    Attributes:
        duals: The dual states, in the structure given.
        skipped: Steps skipped because a constraint or a gradient was not finite.
        inner_state: The inner optimizer's state. With a line search, a pair of the `round` in progress and that.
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
    holds still while the optimizer searches. docs/optimizers.md has the rule, and what is refused.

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
        inner_state = inner.init(params)
        optimizers.check(inner_state, axis_name)
        if optimizers.searches(inner_state):
            inner_state = searching.SearchState(Round.first(len(first)), inner_state)
        return ConstrainedState(structure.unflatten(first), jnp.zeros((), jnp.int32), inner_state)

    def update(
        updates: PyTree, state: ConstrainedState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ConstrainedState]:
        args = _wrappers.constraint_args(params, extra_args)
        held = zip(given, structure.flatten_up_to(state.duals), strict=True)
        duals = structure.unflatten([settings.adopted_if_new(dual) for settings, dual in held])

        def values_at(point: PyTree) -> PyTree:
            return _wrappers.call(constraint_fn, point, args)

        step = searching.step if isinstance(state.inner_state, searching.SearchState) else _step
        penalty = Penalty(duals, values_at, axis_name)
        steps, inner_state, duals, sound = step(inner, updates, state.inner_state, params, penalty, extra_args)
        return _trees.select(sound, steps, optax.tree.zeros_like(steps)), ConstrainedState(
            duals, plus(state.skipped, ~sound), _trees.select(sound, inner_state, state.inner_state)
        )

    return optax.GradientTransformationExtraArgs(init, update)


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
    _, term, _, grads, violations, reading = differentiate(
        lambda point: (jnp.zeros(()), values_at(point), None),
        jax.tree.map(_trainable, optimizers.trained(params), updates),
        duals,
        axis_name,
        functools.partial(pushed, updates),
    )
    sound = _trees.all_finite((term, grads))
    counts = sound & optimizers.is_at_model(state)
    duals, _ = observe(
        duals,
        absent_unless(counts, duals, violations, axis_name),
        num_examples=extra_args.get("num_examples", 1),
        loss=extra_args.get("value", extra_args.get("loss")),
        reading=jax.tree.map(lambda x: jnp.where(counts, x, jnp.zeros_like(x)), reading),
        axis_name=axis_name,
    )
    extra = penalised(optimizers.accepted(extra_args, state), penalty, term, grads)
    steps, state = inner.update(grads, optimizers.without_false_plateau(state, duals), params, **extra)
    return steps, state, duals, sound


def _with_cadence(dual: DualState) -> DualState:
    return dual if rule_of(dual).update_examples > 0 else dual.replace(method=dual.method.replace(update_examples=1))


def _trainable(leaf: Any, gradient: Any) -> Any:
    """Integers that came with a float gradient are parameters. Other integers are constants."""
    return jnp.asarray(leaf, float) if _trees.is_inexact(gradient) and not _trees.is_inexact(leaf) else leaf
