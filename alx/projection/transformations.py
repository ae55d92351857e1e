"""`project_gradient` and `projected`, as Optax transformations."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array, lax
from optax import contrib

from alx import _checks, _trees, _wrappers
from alx._replicas import AxisName
from alx._trees import PyTree, nodes
from alx._wrappers import LINE_SEARCHES, AddsGradient, refuse
from alx.projection.gradient_projection import gradient_step, projected_step
from alx.projection.linear_algebra import MAX_ITERATIONS
from alx.projection.linearization import linearize
from alx.projection.problem import ConstraintFn, Mask, check_constraints, freeze, movable_leaves, problem_at, solving
from alx.projection.state import ProjectionState, counted, initial_state


def project_gradient(
    equality: ConstraintFn,
    *,
    mask: Mask = None,
    axis_name: AxisName = None,
    max_iterations: int = MAX_ITERATIONS,
) -> optax.GradientTransformationExtraArgs:
    """Remove the gradient's part along the constraints' normals: for one, u − (u·∇c / ∇c·∇c)∇c.

    Chained with `optax.sgd` this is plain projected gradient descent. It never corrects the residual, so
    it drifts off a curved constraint, and an optimizer such as Adam turns the step out of the tangent
    plane again. `projected` has neither fault. The arguments are those of `projected`.

    Example:
        >>> tx = alx.project_gradient(lambda x: x[0] - 1)
        >>> params = jnp.ones(2)
        >>> tx.update(jnp.array([3.0, 4.0]), tx.init(params), params)[0].tolist()
        [0.0, 4.0]
    """
    _wrappers.check_function("equality", equality)
    return _transformation(gradient_step, optax.identity(), equality, None, mask, axis_name, max_iterations)


def projected(
    optimizer: optax.GradientTransformation,
    equality: ConstraintFn | None = None,
    *,
    inequality: ConstraintFn | None = None,
    mask: Mask = None,
    axis_name: AxisName = None,
    max_iterations: int = MAX_ITERATIONS,
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimizer so that every step ends on the constraints. An infeasible start takes a few steps.

    It projects the gradient, runs `optimizer`, projects the step, and retracts its end onto the constraints with
    safeguarded Gauss-Newton corrections, all from one Jacobian. With many constraints it never forms that
    Jacobian. When the constraint, a gradient or the optimizer's update is not finite, the update is zero, the state
    is kept and the skip is counted.

    `update` needs `params`. It reads `constraint_args=`, and passes every extra argument on.

    Args:
        optimizer: Any first-order optimizer, including its learning rate and any clipping. `projected`
            comes last in a chain. Those that cannot be projected, such as line searches and schedule-free
            ones, are refused at `init`.
        equality: `equality(params, *constraint_args)` returns a pytree of arrays to hold at 0. It is
            evaluated in float32 or wider, at full matrix precision.
        inequality: Likewise, to hold at or below 0. A step covers at most 90% of the way to a boundary.
            Residuals returned in a dict have a row each in `report`.
        mask: Which parameters may move, as in `optax.masked`: a pytree of bools, or a function of `params`
            that returns one. The others get a zero update.
        axis_name: The replica axis, over which the constraints are averaged. The gradient given to
            `update` must already be averaged over it.
        max_iterations: The limit on each iterative solve. Reaching it is counted in `unconverged`.

    Example:
        >>> tx = alx.projected(optax.adam(0.1), lambda w: w @ w - 1)
        >>> w = jnp.array([3.0, 4.0])
        >>> opt_state = tx.init(w)
        >>> for _ in range(5):
        ...     update, opt_state = jax.jit(tx.update)(jnp.array([1.0, 0.0]), opt_state, w)
        ...     w = optax.apply_updates(w, update)
        >>> print(f"{w @ w:.4f}")
        1.0000
    """
    check_constraints(equality, inequality)
    return _transformation(projected_step, optimizer, equality, inequality, mask, axis_name, max_iterations)


def _transformation(
    step: Callable[..., tuple[PyTree, ProjectionState, optax.OptState]],
    optimizer: optax.GradientTransformation,
    equality: ConstraintFn | None,
    inequality: ConstraintFn | None,
    mask: Mask,
    axis_name: AxisName,
    max_iterations: int,
) -> optax.GradientTransformationExtraArgs:
    inner = _wrappers.inner_optimizer(optimizer)
    _checks.require(operator.index(max_iterations) > 0, "max_iterations", max_iterations, "above 0")

    def init(params: PyTree) -> ProjectionState:
        inner_state = inner.init(params)
        check_optimizer(inner_state, inequality is not None)
        return initial_state(inner_state, [False] * (equality is not None) + [True] * (inequality is not None))

    def update(
        updates: PyTree, state: ProjectionState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ProjectionState]:
        args = _wrappers.constraint_args(params, extra_args)
        movable = movable_leaves(mask, params, updates)
        grads = freeze(updates, movable)
        own_precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        nothing, inner_state, state = optax.tree.zeros_like(grads), state.inner_state, state.replace(inner_state=None)

        def optimize(sound: Array, grads: PyTree, params: PyTree) -> tuple[PyTree, optax.OptState]:
            def run() -> tuple[PyTree, optax.OptState]:
                with jax.default_matmul_precision(own_precision):
                    updates, new_state = inner.update(grads, inner_state, params, **extra_args)
                updates = optax.tree.cast_like(freeze(updates, movable), nothing)
                return updates, _trees.select(_trees.all_finite(updates), new_state, inner_state)

            # A branch lets the update take the gradient's place. Choosing afterwards would keep both in memory.
            return lax.cond(sound, run, lambda: (grads, inner_state))

        with jax.default_matmul_precision("highest"):
            problem = problem_at(params, movable, equality, inequality, args, axis_name)
            inputs = problem.evaluate(problem.point), grads, state, inner_state
        with solving(inputs):
            linear = linearize(problem.differentiable(), max_iterations)
            sound = _trees.all_finite(grads) & linear.finite
            updates, stepped, inner_state = step(
                problem, linear, grads, params, state, functools.partial(optimize, sound)
            )
        # Waiting for every figure that reads the parameters lets XLA update them in place.
        figures = stepped.residual, stepped.unmet, stepped.kinked, stepped.altered, stepped.fingerprint
        sound &= _trees.all_finite((updates, [figure.astype(float) for figure in figures]))
        state = _trees.select(sound, stepped, state).replace(skipped=counted(state.skipped, ~sound))
        return _trees.select(sound, updates, nothing), state.replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


ALWAYS: dict[type | tuple[type, ...], str] = {
    LINE_SEARCHES: (
        "has a line search, which would leave the constraints as it searches. "
        "Use a first-order optimizer with a learning rate, such as optax.adam."
    ),
    contrib.ScheduleFreeState: (
        "is schedule-free: the weights that it evaluates are an average, which is not on the constraints. "
        "Use an optimizer with a decaying schedule, or train with a multiplier and end with alx.project."
    ),
    optax.LookaheadState: (
        "is a lookahead, whose slow weights would not be on the constraints. "
        "Use its fast optimizer alone, or train with a multiplier and end with alx.project."
    ),
    AddsGradient: (
        "holds alx.constrained, whose gradient would miss the projection. "
        "Put it outside: alx.constrained(alx.projected(optimizer, ...), ...)."
    ),
}
SAM = (
    "is SAM, whose gradient from the perturbed point would miss the projection. "
    "Put it outside: optax.contrib.sam(alx.projected(optimizer, ...), adv_optimizer, opaque_mode=True)."
)
WITH_INEQUALITIES: dict[type | tuple[type, ...], str] = {
    contrib.SAMState: SAM,
    contrib.DAdaptAdamWState: (
        "is D-Adaptation, whose learning rate grows without bound when a boundary stops its steps. "
        "Use optax.contrib.prodigy, which measures the distance really travelled."
    ),
}


def check_optimizer(state: optax.OptState, has_inequalities: bool) -> None:
    refuse(state, ALWAYS | WITH_INEQUALITIES if has_inequalities else ALWAYS, "projected")
    if any(sam.cache is None for _, sam in nodes(state, contrib.SAMState)):  # Opaque: it takes its own gradients.
        raise ValueError(f"optimizer {SAM}")
