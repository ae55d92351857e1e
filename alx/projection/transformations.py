"""`project_gradient` and `projected`."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from alx import _checks, _trees, _wrappers
from alx._replicas import AxisName
from alx._trees import PyTree
from alx.projection import geometry, pull_back
from alx.projection.active_set import has_inequalities
from alx.projection.geometry import MAX_ITERATIONS
from alx.projection.linear import Linearization
from alx.projection.problem import ConstraintFn, Problem, freeze, movable_leaves, problem_at
from alx.projection.state import ProjectionState, counted, initial_state, with_outcome, with_step


def project_gradient(
    equality: ConstraintFn,
    *,
    mask: Any = None,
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

    def step(
        problem: Problem, linear: Linearization, grads: PyTree, state: ProjectionState, optimize: Any
    ) -> tuple[PyTree, ProjectionState]:
        gradient = problem.take(grads)
        blocked, converged = geometry.blocked_descent(linear, gradient, state.step_length)
        away = pull_back.distance(linear, linear.residuals) - problem.resolution().norm()
        return problem.put(grads, gradient + blocked), with_outcome(state, linear, linear.residuals, away, converged)

    return _transformation(step, optax.identity(), equality, None, mask, axis_name, max_iterations)


def projected(
    optimizer: optax.GradientTransformation,
    equality: ConstraintFn | None = None,
    *,
    inequality: ConstraintFn | None = None,
    mask: Any = None,
    axis_name: AxisName = None,
    max_iterations: int = MAX_ITERATIONS,
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimizer so that every step ends on the constraints. An infeasible start takes a few steps.

    It projects the gradient, runs `optimizer`, projects the step, and pulls the landing point back with
    safeguarded Gauss-Newton corrections, all from one Jacobian. With many constraints it never forms that
    Jacobian. When the constraint or a gradient is not finite, the update is zero, the state is kept and the
    skip is counted.

    `update` needs `params`. It reads `constraint_args=`, and passes every extra argument on.

    Args:
        optimizer: Any first-order optimizer, including its learning rate and any clipping. `projected`
            comes last in a chain. Line searches are not supported.
        equality: `equality(params, *constraint_args)` returns a pytree of arrays to hold at 0. It is
            evaluated in float32 or wider, at full matrix precision.
        inequality: Likewise, to hold at or below 0.
        mask: Which parameters may move, as in `optax.masked`: a pytree of bools, or a function of `params`
            that returns one. The others get a zero update.
        axis_name: The replica axis, over which the constraints are averaged. The gradient given to
            `update` must already be averaged over it.
        max_iterations: The limit on each matrix-free solve. Reaching it is counted in `unconverged`.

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
    if equality is None and inequality is None:
        raise ValueError("equality and inequality are both None. Give projected at least one of them.")
    for name, function in {"equality": equality, "inequality": inequality}.items():
        if function is not None:
            _wrappers.check_function(name, function)

    return _transformation(_projected_step, optimizer, equality, inequality, mask, axis_name, max_iterations)


def _projected_step(
    problem: Problem,
    linear: Linearization,
    grads: PyTree,
    state: ProjectionState,
    optimize: Callable[[PyTree], tuple[PyTree, optax.OptState]],
) -> tuple[PyTree, ProjectionState]:
    gradient = problem.take(grads)
    reach = jnp.maximum(state.step_length, 2 * problem.resolution().norm())
    blocked, gradient_converged = geometry.blocked_descent(linear, gradient, reach)
    updates, inner_state = optimize(problem.put(grads, gradient + blocked))
    step = problem.take(updates)
    if has_inequalities(linear):
        # Give back the blocked push, at the optimizer's own rate. It holds the point on a boundary against
        # Adam's sideways steps, and still lets a stronger pull, such as weight decay, take it off.
        step += blocked * geometry.effective_rate(blocked, problem.take(optimize(grads)[0]) - step)
    least_reach = 4 * geometry.margin(step) if has_inequalities(linear) else 0.0
    step, step_converged = geometry.allowed_step(linear, step)
    landing = pull_back.land(problem, linear, step)
    converged = gradient_converged & step_converged & landing.converged
    state = with_outcome(state, linear, landing.residuals, landing.distance - landing.rounding, converged)
    state = with_step(state, problem, landing.step, jnp.maximum(step.norm(), least_reach))
    residual = jnp.where(jnp.isfinite(landing.distance + step.norm()), state.residual, jnp.nan)
    return problem.put(updates, landing.step), state._replace(residual=residual, inner_state=inner_state)


def _transformation(
    step: Callable[..., tuple[PyTree, ProjectionState]],
    optimizer: optax.GradientTransformation,
    equality: ConstraintFn | None,
    inequality: ConstraintFn | None,
    mask: Any,
    axis_name: AxisName,
    max_iterations: int,
) -> optax.GradientTransformationExtraArgs:
    inner = _wrappers.inner_optimizer(optimizer)
    _checks.require(operator.index(max_iterations) > 0, "max_iterations", max_iterations, "above 0")

    def init(params: PyTree) -> ProjectionState:
        inner_state = inner.init(params)
        _check_inner(inner_state)
        return initial_state(inner_state)

    def update(
        updates: PyTree, state: ProjectionState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ProjectionState]:
        args = _wrappers.constraint_args(params, extra_args)
        movable = movable_leaves(mask, params, updates)
        grads = freeze(updates, movable)
        own_precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]

        def optimize(grads: PyTree) -> tuple[PyTree, optax.OptState]:
            with jax.default_matmul_precision(own_precision):
                updates, inner_state = inner.update(grads, state.inner_state, params, **extra_args)
            return freeze(updates, movable), inner_state

        with jax.default_matmul_precision("highest"):
            problem = problem_at(params, movable, equality, inequality, args, axis_name)
            with _uncompiled_if_eager((problem.evaluate(problem.point), grads, state)):
                linear = geometry.linearize(problem, max_iterations)
                updates, stepped = step(problem, linear, grads, state, optimize)
        sound = linear.finite & _trees.all_finite((grads, stepped.residual))
        updates = _trees.select(sound, updates, optax.tree.zeros_like(grads))
        return updates, _trees.select(sound, stepped, state)._replace(skipped=counted(state.skipped, ~sound))

    return optax.GradientTransformationExtraArgs(init, update)


@contextlib.contextmanager
def _uncompiled_if_eager(inputs: PyTree) -> Iterator[None]:
    """Outside jit, run the solver's loops in Python; they would be compiled anew at every call."""
    with contextlib.nullcontext() if _checks.is_traced(inputs) else jax.disable_jit():
        yield


def _check_inner(inner_state: optax.OptState) -> None:
    searches: Any = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)
    if _trees.nodes(inner_state, searches):
        raise ValueError(
            "optimizer has a line search, which would leave the constraints as it searches. "
            "Use a first-order optimizer with a learning rate, such as optax.adam."
        )
    if _trees.nodes(inner_state, _wrappers.AddsGradient):
        raise ValueError(
            "optimizer holds alx.constrained, whose gradient would miss the projection. "
            "Put it outside: alx.constrained(alx.projected(optimizer, ...), ...)."
        )
