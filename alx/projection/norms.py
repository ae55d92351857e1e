"""Norms that `project` can differentiate twice everywhere, so that it can end at the apex of a cone.

A norm r = √s is the least value of (s/t + t)/2, taken at t = r. Keeping t above a tiny floor gives Huber's function,
which is the norm itself above the floor, and a parabola below it. `project` evaluates every square root that way.

References:
    Chan, Golub and Mulet, A nonlinear primal-dual method for total variation-based image restoration, SIAM Journal
    on Scientific Computing 20(6), 1999, for why Newton's method needs more curvature than a norm has.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from alx._numerics import ratio
from alx.projection.linear_algebra import Vector, noise
from alx.projection.problem import Problem


def smoothed(problem: Problem, point: Vector, reach: Array, relaxation: list[Array] | None = None) -> Problem:
    """The problem at `point`, with each root's floor a tiny share of its value `reach` away from there.

    A norm has no curvature towards its zero, so Newton's step overshoots that. `relaxation` gives each root that share
    of the curvature of the parabola with t fixed, whose minimum is the zero. It changes no value and no gradient.
    """
    direction = noise(point)
    typical = zip(roots(problem, point), roots(problem, point + direction * (reach / direction.norm())), strict=True)
    floors = [lax.stop_gradient(jnp.fmax(point.eps**0.7 * jnp.fmax(*pair), 1e-10)) for pair in typical]

    def evaluate(point: Vector) -> Vector:
        settings = zip(floors, relaxation or [0 * floor for floor in floors], strict=True)
        return _evaluate_with(problem, point, sqrt=lambda square: _huber(square, *next(settings)))

    return dataclasses.replace(problem, point=point, evaluate=evaluate)


def relaxed(problem: Problem, last: list[Array], old: Vector, new: Vector, share: Array) -> list[Array]:
    """The relaxation under which the step from `old` to `new`, taken whole, would have ended at each root's zero."""
    pairs = zip(roots(problem, old), roots(problem, new), strict=True)
    changes = [ratio(abs(after - before), before * share.astype(before.dtype)) for before, after in pairs]
    return [jnp.fmin((relaxation + 1e-3) * change, 1) for relaxation, change in zip(last, changes, strict=True)]


def _huber(square: Array, floor: Array, relaxation: Array) -> Array:
    below = abs(square) < floor**2
    root = jnp.sqrt(jnp.where(below, floor**2, square))
    fixed = lax.stop_gradient(root)
    return root + jnp.where(below, 1, relaxation) * ((square / fixed + fixed) / 2 - root)


def roots(problem: Problem, point: Vector) -> list[Array]:
    """Every square root that the constraints take at `point`, in order."""
    found = []

    def record(square: Array) -> Array:
        found.append(jnp.sqrt(square))
        return found[-1]

    _evaluate_with(problem, point, sqrt=record)
    return found


def _evaluate_with(problem: Problem, point: Vector, sqrt: Callable[[Array], Array]) -> Vector:
    """The residuals at `point`, with `sqrt` in place of every square root."""

    def interpret(closed: core.ClosedJaxpr, inputs: list[Array]) -> list[Array]:
        values = dict(zip([*closed.jaxpr.constvars, *closed.jaxpr.invars], [*closed.consts, *inputs], strict=True))

        def read(variables: Sequence[core.Var | core.Literal]) -> list[Array]:
            return [v.val if isinstance(v, core.Literal) else values[v] for v in variables]

        for equation in closed.eqns:
            if equation.primitive.name == "sqrt":
                results = [sqrt(*read(equation.invars))]
            elif equation.primitive.name == "jit":  # As in `jnp.linalg.norm`.
                results = interpret(equation.params["jaxpr"], read(equation.invars))
            else:
                variables = list(dict.fromkeys(v for v in equation.invars if isinstance(v, core.Var)))
                alone = closed.jaxpr.replace(constvars=[], invars=variables, outvars=equation.outvars, eqns=[equation])
                results = jax.core.eval_jaxpr(alone, [], *read(variables))
            values |= zip(equation.outvars, results, strict=True)
        return read(closed.jaxpr.outvars)

    return Vector(interpret(jax.make_jaxpr(problem.evaluate)(point), point.parts))
