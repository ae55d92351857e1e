"""`project_gradient` and `projected`: gradient projection with a retraction, as Optax transformations.

References:
    Rosen, The gradient projection method for nonlinear programming, parts I and II, Journal of the Society for
    Industrial and Applied Mathematics 8(1), 1960, and 9(4), 1961.
"""

import dataclasses
import functools
import gc
import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array, lax
from optax import contrib

from alx import _arrays, _checks, _wrappers
from alx._arrays import PyTree, all_finite, nodes, plus, ratio, select
from alx._replicas import AxisName
from alx.projection.linear_algebra import MAX_ITERATIONS, Vector, each, solving, where
from alx.projection.linearization import DRIFT, FAR, Linearization, Solution, is_dense, linearize
from alx.projection.problem import ConstraintFn, Mask, Problem, freeze, given_constraints, movable_of_kind, problem_at

Optimize = Callable[[PyTree], tuple[PyTree, optax.OptState]]  # The inner optimizer, as a function of the gradient.

MAX_CORRECTIONS = 30
MAX_HALVINGS = 20
# The share of the room to a boundary that a step leaves, as in an interior-point method. A loss with a logarithm is
# steep there, and one gradient from the very edge would stall Adam for good.
KEPT_ROOM = 0.1
ROWS = 32
BYTES = 1024
OTHERS = "others"  # Shares one row among the names that do not fit.
SLACK, BINDING, VIOLATED = range(3)
Row = tuple[str, float, int]  # A constraint's bound, residual and status.


class StatusTable(NamedTuple):
    """How each named constraint fared on the last step.

    An optimizer's `init` is not given the constraints' arguments, so it cannot learn their names, and a state may not
    change its structure later. So the table has a fixed size, and holds the names as bytes.
    """

    text: Array  # A line of UTF-8 for each row: its name, a tab and its bound.
    residuals: Array
    statuses: Array  # SLACK, BINDING or VIOLATED.

    def entries(self) -> list[tuple[str, Row]]:
        """Each row after its name, on the host. Residuals that have no name have an empty one."""
        lines = np.asarray(self.text, np.uint8).tobytes().rstrip(b"\0").decode().split("\n")
        labels = enumerate(line.rsplit("\t", 1) for line in lines)
        return [(name, (bound, float(self.residuals[i]), int(self.statuses[i]))) for i, (name, bound) in labels]


@dataclasses.dataclass(frozen=True)
class Definition:
    """What a projection was built with. Its state carries this, so that `finish` can keep the constraints."""

    equality: ConstraintFn | None = dataclasses.field(compare=False)
    inequality: ConstraintFn | None = dataclasses.field(compare=False)
    identities: tuple[Any, ...]  # What the two functions and the mask are compared by.
    structure: Any = dataclasses.field(compare=False)  # That of the parameters. NNX and Optax may wrap them for `init`.
    movable: tuple[bool, ...] = dataclasses.field(compare=False)  # For each of their leaves.

    @property
    def mask(self) -> PyTree:
        return self.structure.unflatten(self.movable)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # A lambda cannot be pickled, so a pickled state has None in place of this.


def _identity(function: ConstraintFn | None) -> Any:
    """A function's code and the objects that it holds, so that a lambda that is made twice counts as one."""
    if not inspect.isfunction(function):
        return id(function)
    held = gc.get_referents(*function.__closure__ or (), function.__defaults__)
    return function.__code__, *map(id, [*held, function.__kwdefaults__, function.__globals__])


class ProjectionState(struct.PyTreeNode):
    """The state of `projected` and `project_gradient`. Its size does not depend on the constraints.

    Attributes:
        residual: The worst violation, in the constraint's own units: after the last step for `projected`,
            and before it for `project_gradient`.
        steps: Steps taken.
        skipped: Steps skipped because the constraint or a gradient was not finite.
        unconverged: Steps on which a solve ran out of iterations.
        binding: Whether any constraint is an equality, is broken, or held the last step back.
        unmet: Steps in a row that ended away from the constraints.
        altered: Steps that did not start where the one before should have ended.
        step_length: The length of the optimizer's last step.
        room: The greatest distance that the last step left to a boundary that stopped it.
        fingerprint: A checksum of where the last step should have ended.
        roster: The residual and status of each named constraint, which `report` shows.
        inner_state: The inner optimizer's state.
        definition: The constraint functions that `init` was given. It is static, and is not saved in a checkpoint.
        is_defined: Whether the last step used those same functions, with no `constraint_args`.
    """

    residual: Array
    steps: Array
    skipped: Array
    unconverged: Array
    binding: Array
    unmet: Array
    altered: Array
    step_length: Array
    room: Array
    fingerprint: Array
    roster: StatusTable
    inner_state: optax.OptState
    definition: Definition | None = struct.field(pytree_node=False)
    is_defined: Array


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
    return _transformation(_gradient_step, optax.identity(), equality, None, mask, axis_name, max_iterations)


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
    return _transformation(_projected_step, optimizer, equality, inequality, mask, axis_name, max_iterations)


def state_at(params: PyTree, **arguments: Any) -> Any:
    """A state that records how `params` themselves meet the constraints, with no step taken. It is for a report."""
    tx = _transformation(_gradient_step, optax.identity(), **arguments, axis_name=None, max_iterations=MAX_ITERATIONS)
    return tx.update(optax.tree.zeros_like(params), tx.init(params), params)[1]


def _transformation(
    step: Callable[..., tuple[PyTree, ProjectionState, optax.OptState]],
    optimizer: optax.GradientTransformation,
    equality: ConstraintFn | None,
    inequality: ConstraintFn | None,
    mask: Mask,
    axis_name: AxisName,
    max_iterations: int,
) -> optax.GradientTransformationExtraArgs:
    constraints = given_constraints(equality=equality, inequality=inequality)
    inner = _wrappers.inner_optimizer(optimizer)
    _checks.require(operator.index(max_iterations) > 0, "max_iterations", max_iterations, "above 0")

    def definition(params: PyTree) -> Definition:
        identities = tuple(map(_identity, (equality, inequality, *jax.tree.leaves(mask))))
        movable = tuple(movable_of_kind(mask, params, jnp.number))
        return Definition(equality, inequality, identities, jax.tree.structure(params), movable)

    def init(params: PyTree) -> ProjectionState:
        inner_state = inner.init(params)
        _check_optimizer(inner_state, inequality is not None)
        bounds = ["<= 0" if kind == "inequality" else "== 0" for kind in constraints]
        sizes = {name: jnp.zeros((), jnp.float32) for name in ("residual", "step_length", "room", "fingerprint")}
        counts = {name: jnp.zeros((), jnp.int32) for name in ("steps", "skipped", "unconverged", "unmet", "altered")}
        roster = status_table([""] * len(bounds), bounds, jnp.zeros(len(bounds)), jnp.full(len(bounds), SLACK))
        arrays = sizes | counts | {"binding": jnp.array(False), "is_defined": jnp.array(True)}
        return ProjectionState(**arrays, roster=roster, inner_state=inner_state, definition=definition(params))

    def update(
        updates: PyTree, state: ProjectionState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ProjectionState]:
        args = _wrappers.constraint_args(params, extra_args)
        own = definition(params)
        movable, is_defined = _movable(own.movable, params, updates), jnp.array(own == state.definition and not args)
        grads = freeze(updates, movable)
        own_precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        nothing, inner_state, state = optax.tree.zeros_like(grads), state.inner_state, state.replace(inner_state=None)

        def run(grads: PyTree) -> tuple[PyTree, optax.OptState]:
            with jax.default_matmul_precision(own_precision):
                updates, new_state = inner.update(grads, inner_state, params, **extra_args)
            updates = optax.tree.cast_like(freeze(updates, movable), nothing)
            # This norm overflows for an update so long that the step will be skipped. It must not stay in the momentum.
            length = optax.tree.norm(optax.tree.cast(updates, jnp.result_type(float)))
            return updates, select(jnp.isfinite(length), new_state, inner_state)

        with jax.default_matmul_precision("highest"):
            problem = problem_at(params, movable, constraints, args, axis_name)
            problem = problem.joined() if is_dense(problem) else problem
            inputs = problem.evaluate(problem.point), grads, state, inner_state
        with solving(inputs):
            linear = linearize(problem.differentiable(), max_iterations)
            sound = all_finite(grads) & linear.finite
            # A branch lets the update take the gradient's place. Choosing afterwards would keep both in memory.
            optimize = functools.partial(lax.cond, sound, run, lambda grads: (grads, inner_state))
            updates, stepped, new_inner_state = step(problem, linear, grads, state, optimize)
        # Waiting for every figure that reads the parameters lets XLA update them in place.
        figures = stepped.residual, stepped.unmet, stepped.altered, stepped.fingerprint
        sound &= all_finite((updates, [figure.astype(float) for figure in figures]))
        state = select(sound, stepped, state).replace(skipped=plus(state.skipped, ~sound))
        return select(sound, updates, nothing), state.replace(inner_state=new_inner_state, is_defined=is_defined)

    return optax.GradientTransformationExtraArgs(init, update)


def _movable(unmasked: tuple[bool, ...], params: PyTree, grads: PyTree) -> list[bool]:
    """For each leaf, whether it is unmasked and has a gradient. An integer's gradient has the dtype float0."""
    expected, given = _arrays.paths(params), _arrays.paths(grads)
    if given != expected:
        raise ValueError(f"The gradient must match params, whose shapes are {dict(expected)}, but has {dict(given)}.")
    flags = zip(unmasked, jax.tree.leaves(grads), strict=True)
    return [flag and jnp.result_type(gradient) != jax.dtypes.float0 for flag, gradient in flags]


def _check_optimizer(state: optax.OptState, has_inequalities: bool) -> None:
    """Refuse the optimizers that cannot be projected. They are recognised by the types of their states."""
    _wrappers.refuse_private(state, "projected")
    if nodes(state, _wrappers.LINE_SEARCHES):
        raise ValueError(
            "optimizer has a line search, which would leave the constraints as it searches. "
            "Use a first-order optimizer with a learning rate, such as optax.adam."
        )
    if nodes(state, (contrib.ScheduleFreeState, optax.LookaheadState)):
        raise ValueError(
            "optimizer is schedule-free or a lookahead: its weights are an average, which is not on the constraints. "
            "Use an optimizer with a decaying schedule, or train with a multiplier and end with alx.project."
        )
    if nodes(state, _wrappers.ConstrainedState):
        raise ValueError(
            "optimizer holds alx.constrained, whose gradient would miss the projection. "
            "Put it outside: alx.constrained(alx.projected(optimizer, ...), ...)."
        )
    if any(has_inequalities or sam.cache is None for _, sam in nodes(state, contrib.SAMState)):  # None is opaque mode.
        raise ValueError(
            "optimizer is SAM, whose gradient from the perturbed point would miss the projection. "
            "Put it outside: optax.contrib.sam(alx.projected(optimizer, ...), adv_optimizer, opaque_mode=True)."
        )
    if has_inequalities and nodes(state, contrib.DAdaptAdamWState):
        raise ValueError(
            "optimizer is D-Adaptation, whose learning rate grows without bound when a boundary stops its steps. "
            "Use optax.contrib.prodigy, which measures the distance really travelled."
        )


def _gradient_step(
    problem: Problem, linear: Linearization, grads: PyTree, state: ProjectionState, optimize: Optimize
) -> tuple[PyTree, ProjectionState, optax.OptState]:
    gradient = problem.take(grads)
    blocking, binding = _blocking_rows(linear, gradient, 0.0)
    # Nothing removes the drift of earlier steps, so the whole point counts as the step.
    unmet = linear.unmet(linear.residuals, problem.resolution(), problem.point, step=problem.point)
    state = _with_outcome(state, problem, abs(linear.violated(linear.residuals)), binding, unmet, blocking.converged)
    return problem.put(grads, gradient - blocking.change), state, optax.EmptyState()


def _projected_step(
    problem: Problem, linear: Linearization, grads: PyTree, state: ProjectionState, optimize: Optimize
) -> tuple[PyTree, ProjectionState, optax.OptState]:
    # The optimizer sees only the part of the gradient that the constraints allow. A boundary that stopped the last
    # step counts as touched. Otherwise the part that it blocks would fill the momentum, and the steps would cycle.
    gradient = problem.take(grads)
    reach = 2 * state.room.astype(gradient.dtype) + problem.resolution()
    blocking, held = _blocking_rows(linear, gradient, reach)
    optimize = jax.jit(optimize)  # So that it is traced once, though it is called in two places.
    updates, inner_state = optimize(problem.put(grads, gradient - blocking.change))
    step = problem.take(updates)
    if problem.has_inequalities:
        step, held = _release(linear, gradient, blocking, step, held, lambda: problem.take(optimize(grads)[0]))

    # The step adds to no violation, to first order, and stops short of each boundary by at least its own error, so
    # that x ≥ 0 does not end at −1e-9.
    length, error = step.norm(), linear.precision * abs(step).max()
    room = where(problem.is_inequality, each(jnp.maximum, linear.slack() * KEPT_ROOM, error), 0)
    allowing, binding = linear.nearest(step, room - linear.slack(), held=held)
    # From outside, a row held as an equality could stand in the way back.
    held = binding & (_distance(linear, linear.residuals) <= reach)
    end = _retract(problem, linear, step + allowing.change, length, room, held)

    unmet = linear.unmet(end.residuals, end.rounding, problem.point, end.step)
    converged = blocking.converged & allowing.converged & end.converged
    state = _with_outcome(state, problem, abs(linear.violated(end.residuals)), binding, unmet, converged)
    state = _with_step(state, problem, end.step, length).replace(room=where(binding, room, 0).max())
    residual = jnp.where(all_finite((end.residuals, length)), state.residual, jnp.inf)
    return problem.put(updates, end.step), state.replace(residual=residual), inner_state


def _blocking_rows(linear: Linearization, gradient: Vector, reach: Array | float) -> tuple[Solution, Vector]:
    """The part of `gradient` that the constraints block, as the solution's `change`, and the rows that block it.

    An inequality can block if it is broken, or if its boundary is within `reach`.
    """
    return linear.nearest(-gradient, where(linear.slack() > reach, -FAR, linear.residuals.zeros()))


def _release(
    linear: Linearization, gradient: Vector, blocking: Solution, step: Vector, held: Vector, whole: Callable[[], Vector]
) -> tuple[Vector, Vector]:
    """The step and the held rows, after letting momentum or weight decay take the point off a boundary.

    They must overcome the blocked part of the gradient, which the optimizer has not seen. Its step shows a least rate
    for that part. Only if they win at that rate is it run again, on the `whole` gradient, to measure its true rate.
    """
    blocked = blocking.change
    of_step, _ = linear.nearest(step, where(held, 0, -linear.slack()), held=held)  # With its signed multipliers.

    def leaves_at(rate: Array) -> Array:
        return (held & linear.problem.is_inequality & (of_step.multipliers + blocking.multipliers * rate < 0)).any()

    def true_rate() -> Array:
        """The step per unit of `blocked`: a harmonic mean over the coordinates, which errs on the low side."""
        slowness = each(ratio, abs(blocked), abs(whole() - step))
        weight = where(slowness > 0, each(jnp.square, blocked * ratio(1, abs(blocked).max())), 0)
        return ratio(weight.sum(), weight.dot(slowness))

    least_rate = ratio(jnp.maximum((blocked - gradient).dot(step), 0), gradient.dot(gradient))
    rate = lax.cond(leaves_at(least_rate), true_rate, lambda: least_rate)
    return where(leaves_at(rate), step - blocked * rate, step), held & ~leaves_at(rate)


class Retraction(NamedTuple):
    """The best step so far, with its corrections, and the state of the search for more of them."""

    step: Vector
    residuals: Vector  # At the end of the step.
    miss: Array  # About how far that is from where it should be.
    rounding: Array  # The distance that rounding the parameters alone could leave.
    converged: Array
    damping: Array
    go_on: Array
    iteration: Array


def _distance(
    linear: Linearization, residuals: Vector, room: Vector | float = 0.0, held: Vector | bool = False
) -> Array:
    """About how far `residuals` are from leaving at least `room` to each boundary, and exactly that to those `held`."""
    return jnp.where(all_finite(residuals), linear.violated(linear.distances(residuals) + room, held).norm(), jnp.inf)


def _retract(
    problem: Problem, linear: Linearization, step: Vector, length: Array, room: Vector, held: Vector
) -> Retraction:
    """Correct `step`, and halve it until it ends no further out than it began. `length` is the optimizer's own."""
    start = _distance(linear, linear.residuals)

    def attempt(last: tuple[Array, Retraction]) -> tuple[Array, Retraction]:
        share = last[0] / 2
        partial_room = where(held, linear.slack() * (1 - share) + room * share, room)
        halved = untried._replace(step=last[1].step * 0.5)
        end = _corrected(problem, linear, halved, length * share, partial_room, held)
        no_further = _distance(linear, end.residuals) <= start + DRIFT * share * length + end.rounding
        return share, end._replace(go_on=~no_further & (share > 2.0**-MAX_HALVINGS))

    zero, go_on = jnp.zeros_like(length), linear.finite & jnp.isfinite(length)
    untried = Retraction(step * 2, linear.residuals, zero, zero, linear.finite, zero, go_on, jnp.ones((), int))
    return lax.while_loop(lambda last: last[1].go_on, attempt, (zero + 2, untried))[1]


def _corrected(
    problem: Problem, linear: Linearization, untried: Retraction, length: Array, room: Vector, held: Vector
) -> Retraction:
    """Gauss-Newton corrections for as long as they help, damped as in Levenberg-Marquardt until one does."""

    def correct(best: Retraction) -> Retraction:
        solution, _ = linear.nearest(None, linear.distances(best.residuals) + room, best.damping, held)
        step = best.step + solution.change
        point = problem.moved(step)
        residuals = problem.evaluate(point)
        size, miss = solution.change.norm(), _distance(linear, residuals, room, held)
        rounding = ratio(problem.rounding(point, solution.change), size) + 1.5 * point.eps * (length + step.norm())
        promised = best.miss - solution.residual.norm()
        helped = best.miss - miss > jnp.maximum(0.1 * promised, 0)
        improved = best._replace(step=step, residuals=residuals, miss=miss)
        end = select(helped, improved, best._replace(damping=jnp.maximum(8 * best.damping, 1e-4)))
        go_on = jnp.where(helped, miss < 0.9 * best.miss, best.miss == away)
        go_on &= (jnp.minimum(size, end.miss) > rounding) & solution.converged & (best.iteration < MAX_CORRECTIONS)
        converged = best.converged & solution.converged
        return end._replace(rounding=rounding, converged=converged, go_on=go_on, iteration=best.iteration + 1)

    residuals = problem.evaluate(problem.moved(untried.step))
    away = _distance(linear, residuals, room, held)
    first = untried._replace(residuals=residuals, miss=away, go_on=(away > 0) & jnp.isfinite(away))
    return lax.while_loop(lambda best: best.go_on, correct, first)


def _with_outcome(
    state: ProjectionState, problem: Problem, violations: Vector, binding: Vector, unmet: Array, converged: Array
) -> ProjectionState:
    """Record where a step ended. `violations` and `binding` are for each row, and `unmet` for each array of rows."""
    statuses = jnp.where(unmet, VIOLATED, jnp.where(problem.maxima(binding), BINDING, SLACK))
    return state.replace(
        residual=violations.max(),
        steps=plus(state.steps, 1),
        unconverged=plus(state.unconverged, ~converged),
        binding=statuses.max() != SLACK,
        unmet=jnp.where(unmet.any(), plus(state.unmet, 1), 0),
        roster=status_table(problem.names, problem.bounds, problem.maxima(violations), statuses),
    )


def _with_step(state: ProjectionState, problem: Problem, step: Vector, length: Array) -> ProjectionState:
    """Remember where `step` leads, and notice if the step before did not lead here."""
    here = _fingerprint(problem.point)
    precision = max(float(jnp.finfo(dtype).eps) for dtype in (jnp.float32, *problem.storage))
    expected, last_length = state.fingerprint.astype(here.dtype), state.step_length.astype(here.dtype)
    margin = 100 * precision * here + 0.02 * last_length * jnp.sqrt(here)  # The update may be bfloat16.
    altered = plus(state.altered, (expected > 0) & (abs(here - expected) > margin))
    return state.replace(altered=altered, step_length=length, fingerprint=_fingerprint(problem.moved(step)))


def _fingerprint(point: Vector) -> Array:
    return jnp.sum((max(point.parts, key=jnp.size) + 0.5) ** 2)  # Constant on neither a sphere nor a simplex.


def status_table(names: list[str], bounds: list[str], residuals: Array, statuses: Array) -> StatusTable:
    """From a name, a bound, a residual and a status for each array of residuals. Arrays may share a name."""
    shown = list(dict.fromkeys(names))
    while True:
        rows = [name if name in shown else OTHERS for name in names]
        members = {row: np.array(rows) == row for row in rows}
        lines = [f"{row}\t{', '.join(dict.fromkeys(np.array(bounds)[own]))}" for row, own in members.items()]
        if len(text := "\n".join(lines).encode()) <= BYTES and len(lines) <= ROWS:
            break
        shown = shown[: min(len(shown), ROWS) - 1]
    table = np.pad(list(members.values()), ((0, ROWS - len(members)), (0, 0)))
    typed = residuals.astype(jnp.float32), statuses.astype(jnp.int32)
    worst = (jnp.where(table, values[None], 0).max(1) for values in typed)
    return StatusTable(jnp.asarray(np.frombuffer(text.ljust(BYTES, b"\0"), np.uint8)), *worst)
