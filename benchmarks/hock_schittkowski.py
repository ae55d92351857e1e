"""`projected` on the Hock-Schittkowski problems, with one setting for all, beside SciPy's SLSQP.

Run from the repository's root: python -m benchmarks.hock_schittkowski
"""

import argparse
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import sif2jax
from jax.flatten_util import ravel_pytree
from scipy import optimize

import alx

STEPS = 5000
CORRECTED = {34: -math.log(math.log(10))}


def functions(problem):
    """The loss, the equalities and the inequalities (≤ 0, bounds included) of a flat vector."""
    y0 = problem.y0
    low, high = getattr(problem, "bounds", None) or (np.full(y0.shape, -np.inf), np.full(y0.shape, np.inf))
    low, high = np.asarray(low), np.asarray(high)

    def general(y, kind):
        parts = problem.constraint(y)[kind] if hasattr(problem, "constraint") else None
        return jnp.zeros(0) if parts is None else ravel_pytree(parts)[0]

    def inequality(y):
        return jnp.concatenate([-general(y, 1), (low - y)[np.isfinite(low)], (y - high)[np.isfinite(high)]])

    return lambda y: problem.objective(y, problem.args), lambda y: general(y, 0), inequality


def by_projection(loss, equality, inequality, y0, scales):
    """`scales` multiplies the loss, then each equality, then each inequality."""
    split = 1 + equality(y0).size
    tx = alx.projected(
        optax.adam(optax.cosine_decay_schedule(0.3, STEPS)),
        lambda y: scales[1:split] * equality(y),
        inequality=lambda y: scales[split:] * inequality(y),
    )

    def step(carry, _):
        y, opt_state = carry
        update, opt_state = tx.update(scales[0] * jax.grad(loss)(y), opt_state, y)
        return (y + update, opt_state), None

    return jax.lax.scan(step, (y0, tx.init(y0)), length=STEPS)[0][0]


def by_slsqp(loss, equality, inequality, y0):
    constraints = [
        {"type": kind, "fun": jax.jit(lambda y, f=f: -f(y)), "jac": jax.jit(jax.jacfwd(lambda y, f=f: -f(y)))}
        for kind, f in (("eq", equality), ("ineq", inequality))
        if f(y0).size
    ]
    value, gradient = jax.jit(loss), jax.jit(jax.grad(loss))
    options = {"maxiter": 1000, "ftol": 1e-10}
    jac = lambda y: np.array(gradient(y))  # noqa: E731
    return optimize.minimize(value, y0, jac=jac, constraints=constraints, method="SLSQP", options=options).x


def compare(number, problem, quick):
    """Whether `projected` solves it as it is, with the loss scaled, and with rows scaled; and whether SLSQP does."""
    loss, equality, inequality = functions(problem)
    y0 = jnp.asarray(problem.y0, float)
    optimum = CORRECTED.get(number, float(problem.expected_objective_value))

    def solved(y):
        violation = np.max(np.hstack([abs(equality(y)), inequality(y), 0]))
        return bool(violation < 1e-4 and abs(loss(y) - optimum) <= 1e-3 * max(1, abs(optimum)))

    ones = np.ones(1 + equality(y0).size + inequality(y0).size)
    scalings = [ones] + [np.where(row, factor, 1) for row in np.eye(len(ones)) for factor in (1e-4, 1e4)]
    solve = jax.jit(lambda scales: by_projection(loss, equality, inequality, y0, scales))
    ends = [solve(scales) for scales in scalings[: 3 if quick else None]]
    results = [solved(y) for y in ends]
    row = results[:3] if quick else [*results[:3], all(results[3:]), solved(by_slsqp(loss, equality, inequality, y0))]
    print(f"HS{number:<3} optimum {optimum:<12.6g} reached {loss(ends[0]):<12.6g}", *map(int, row), flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=6)
    parser.add_argument("--last", type=int, default=49)
    parser.add_argument("--quick", action="store_true", help="leave out SLSQP and the scaled constraints")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    available = {problem.name: problem for problem in sif2jax.problems}
    chosen = {n: available.get(f"HS{n}") for n in range(args.first, args.last + 1)}
    rows = [
        compare(n, p, args.quick) for n, p in chosen.items() if p is not None and p.expected_objective_value is not None
    ]
    titles = ["projected", "loss × 1e-4", "loss × 1e4", "any one constraint × 1e±4", "SLSQP"]
    for title, count in zip(titles, np.sum(rows, 0), strict=False):
        print(f"{title}: {count} of {len(rows)}")


if __name__ == "__main__":
    main()
