"""`constrained` around L-BFGS and the line searches."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import alx
from tests.helpers import close, descend, toward


def search(tx, loss, params, steps, watch=lambda params, state: None, **extra_args):
    """Optax's own L-BFGS loop. Returns the last parameters and state, and what `watch` saw after each step."""

    def step(carry, _):
        params, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        grad = optax.tree.conj(grad)
        updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=loss, **extra_args)
        params = optax.apply_updates(params, updates)
        return (params, state), watch(params, state)

    (params, state), seen = jax.lax.scan(step, (params, tx.init(params)), length=steps)
    return params, state, seen


class Problem(NamedTuple):
    """Minimise ½·curve·|w|² − pull·w.

    The constraints are square·|w|² + normal·w ≤ bound and circle·(|w|² − 1) + line·(w₀ − 1) = 0.
    """

    answer: tuple = (0.6, 0.8)
    multipliers: tuple = (2, 0)
    start: tuple = (0, 0)
    curve: float = 1
    pull: tuple = (3, 4)
    square: float = 1
    normal: tuple = (0, 0)
    bound: float = 1
    circle: float = 0
    line: float = 0
    cap: float = 1e30
    loss_unit: float = 1
    unit: float = 1

    def loss(self, w):
        return self.loss_unit * (self.curve / 2 * w @ w - self.pull @ w)

    def values(self, w):
        equality = self.circle * (w @ w - 1) + self.line * (w[0] - 1)
        return self.unit * (self.square * w @ w + self.normal @ w - self.bound), self.unit * equality

    def as_arrays(self):
        return Problem._make(map(np.float32, self))


PROBLEMS = {
    "the ball": Problem(),
    "from the loss's minimum": Problem(start=(3, 4)),
    "from the boundary": Problem(start=(1, 0)),
    "from next to zero": Problem(start=(1e-6, 0)),
    "from afar": Problem(start=(-300, 100)),
    "slack": Problem((3, 4), (0, 0), bound=100),
    "an equality": Problem(multipliers=(0, 2), square=0, circle=1),
    "an equality that pushes out": Problem(multipliers=(0, -0.25), pull=(0.3, 0.4), square=0, circle=1),
    "an equality from next to zero": Problem(multipliers=(0, 2), start=(1e-6, 0), square=0, circle=1),
    "both": Problem((0, 1), (3, 1.5), square=0, normal=(1, 0), bound=0, circle=1),
    "a linear loss": Problem(multipliers=(2.5, 0), curve=0),
    "a linear program": Problem(multipliers=(5, 0), curve=0, square=0, normal=(0.6, 0.8)),
    "a concave loss": Problem(multipliers=(7.5, 0), curve=-10, start=(0.01, 0)),
    "a concave loss on a line": Problem((1, 0), (0, 10), (0.01, 0), curve=-10, pull=(0, 0), square=0, line=1),
    "an answer at zero": Problem((0, 0), (5, 0), (1, 1), square=0, normal=(0.6, 0.8), bound=0),
    "a small loss": Problem(loss_unit=1e-6),
    "a large loss": Problem(loss_unit=1e6),
    "a small constraint": Problem(unit=1e-10),
    "a large constraint": Problem(unit=1e10),
}
STEPS = 400  # Most take a tenth of this. The rest shows that they stay.


@functools.partial(jax.jit, static_argnames="optimizer")
def solve(problem, optimizer=optax.lbfgs):
    def watch(w, state):
        return state.duals[0].multiplier, optax.value_and_grad_from_state(problem.loss)(w, state=state), w

    duals = alx.at_most(0.0, method=alx.methods.auto(max_multiplier=problem.cap)), alx.equal_to(0.0)
    return search(alx.constrained(optimizer(), problem.values, duals), problem.loss, problem.start, STEPS, watch)


@pytest.mark.slow
@pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)
def test_lbfgs_reaches_the_answer(problem):
    w, state, _ = solve(problem.as_arrays())
    close(w, problem.answer, 1e-3)
    close(np.array([d.multiplier for d in state.duals]) * problem.unit / problem.loss_unit, problem.multipliers, 1e-2)


def backtracking():
    return optax.lbfgs(linesearch=optax.scale_by_backtracking_linesearch(30, store_grad=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["the ball", "an equality", "both", "a linear loss"])
def test_so_does_lbfgs_with_backtracking(name):
    close(solve(PROBLEMS[name].as_arrays(), backtracking)[0], PROBLEMS[name].answer, 1e-3)


@pytest.mark.slow
def test_the_cache_holds_the_loss_without_its_penalty():
    problem = Problem().as_arrays()
    _, _, (_, cached, path) = solve(problem)
    close(cached, jax.vmap(jax.value_and_grad(problem.loss))(path), 1e-4)


def test_the_multiplier_holds_still_for_a_round():
    _, state, (multipliers, _, _) = solve(Problem(start=(1, 0)).as_arrays())
    assert 0 < np.count_nonzero(np.diff(multipliers[:20])) <= 6
    assert type(state.duals[0].method) is type(alx.methods.auto())  # So that another optimizer can take over.
    assert alx.report(state).feasible


def test_a_cap_holds():
    w, state, _ = solve(Problem(cap=0.5).as_arrays())
    close((w, state.duals[0].multiplier), (np.array([1.5, 2]), 0.5), 1e-3)


def test_an_impossible_bound_stays_finite_and_is_reported():
    w, state, _ = solve(Problem(bound=-1).as_arrays())
    close(w, [0, 0], 1e-2)
    assert alx.report(state).feasible is False


def test_without_the_loss_it_says_what_to_pass():
    tx = alx.constrained(optax.lbfgs(), jnp.sum, alx.at_most(1.0))
    with pytest.raises(TypeError, match="value_fn=loss_fn"):
        tx.update(jnp.ones(2), tx.init(jnp.ones(2)), jnp.ones(2))


@pytest.mark.slow
def test_complex_parameters():
    tx = alx.constrained(optax.lbfgs(), lambda z: jnp.sum(abs(z) ** 2), alx.at_most(1.0))
    z, _, _ = search(tx, lambda z: jnp.sum(abs(z - (3 + 4j)) ** 2), jnp.array([0.1 - 0.2j]), STEPS)
    close(abs(z[0] - (0.6 + 0.8j)), 0, 1e-3)


@pytest.mark.slow
def test_arguments_indexed_rows_and_two_sides():
    def loss(w, target=(0.0, 0.0, 0.0)):
        return toward(target)(w)

    def values(w, rows):
        return alx.Measurement(w[rows], index=rows)

    def step(carry, _):
        w, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(w, state=state, target=target)
        extra = {"value": value, "grad": grad, "value_fn": loss, "target": target, "num_examples": 3}
        updates, state = tx.update(grad, state, w, constraint_args=(jnp.array([2, 0, 1]),), **extra)
        return (w + updates, state), None

    target = jnp.array([3.0, -4.0, 0.5])
    tx = alx.constrained(optax.lbfgs(), values, alx.between(-1.0, 1.0, shape=(4,)))
    (w, state), _ = jax.lax.scan(step, (jnp.zeros(3), tx.init(jnp.zeros(3))), length=STEPS)
    close((w, state.duals.multiplier), (np.array([1, -1, 0.5]), np.array([2, -3, 0, 0])), 1e-2)


@pytest.mark.slow
def test_a_physics_informed_network():
    """Poisson's equation on a square. The network cannot quite meet all 32 boundary values, which tempts ρ to grow."""
    rng, t = np.random.default_rng(2), np.arange(8) / 8
    inside, held_out = np.float32(rng.uniform(size=(2, 128, 2)))
    edge = np.float32(
        np.concatenate([np.c_[t, 0 * t], np.c_[1 + 0 * t, t], np.c_[1 - t, 1 + 0 * t], np.c_[0 * t, 1 - t]])
    )

    def exact(x):
        return np.sin(np.pi * x).prod(1) + x.prod(1)

    def hidden(p, x):
        return jnp.tanh((x - 0.5) @ p["in"] + p["shift"])

    def loss(p):
        h = hidden(p, inside)
        laplacian = -2 * h * (1 - h**2) @ (p["out"] * jnp.sum(p["in"] ** 2, 0))
        return jnp.mean((laplacian + 2 * np.pi**2 * np.sin(np.pi * inside).prod(1)) ** 2)

    def at_edge(p):
        return hidden(p, edge) @ p["out"]

    @jax.jit
    def finish(p, duals):
        p, _, _ = search(alx.constrained(optax.lbfgs(), at_edge, duals), loss, p, 3000)
        return hidden(p, held_out) @ p["out"]

    start = {"in": 2 * rng.normal(size=(2, 32)), "shift": rng.normal(size=(1, 32)), "out": rng.normal(size=32) / 6}
    start, duals = jax.tree.map(jnp.float32, start), alx.equal_to(exact(edge))
    adam = alx.constrained(optax.adam(optax.cosine_decay_schedule(0.02, 1000)), at_edge, duals)
    path, state = descend(adam, loss, start, 1000)
    close(finish(start, duals), exact(held_out), 2e-3)
    # How near it gets after Adam depends on where that ended, so it is held to Adam's own error.
    trained = jax.tree.map(lambda x: x[-1], path)
    answers = hidden(trained, held_out) @ trained["out"], finish(trained, state.duals)
    before, after = (abs(answer - exact(held_out)).max() for answer in answers)
    assert after < before / 3


@pytest.mark.parametrize("wrap", [optax.flatten, lambda lbfgs: optax.masked(lbfgs, {"a": True, "b": False})])
def test_lbfgs_on_part_of_the_parameters_is_refused_by_name(wrap):
    with pytest.raises(ValueError, match="optax.masked, optax.partition or optax.flatten"):
        alx.constrained(wrap(optax.lbfgs()), lambda p: p["a"], alx.at_most(1.0)).init(
            {"a": jnp.ones(()), "b": jnp.ones(2)}
        )


def test_fresh_samples_are_refused_by_name():
    tx, x = alx.constrained(optax.lbfgs(), lambda x: alx.Measurement(x, features=()), alx.at_most(1.0)), jnp.ones(3)
    with pytest.raises(TypeError, match="features=, but the optimizer has a line search"):
        tx.update(x, tx.init(x), x, value=3.0, grad=x, value_fn=jnp.sum)
