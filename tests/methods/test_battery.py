"""What every method must do, with every bound, by hand and through `constrained`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from scipy import optimize

import alx
from tests.helpers import close, descend, feed, minimize, on_replicas, slope, toward


class Ascent(alx.methods.Method):
    """A method as a user would write it."""

    step: float = 0.02

    def update(self, multiplier, memory, feedback):
        return multiplier + self.step * feedback.violation, memory


METHODS = {
    "auto": alx.methods.auto(),
    "phr": alx.methods.phr(),
    "lagrangian": alx.methods.lagrangian(optax.sgd(0.01, momentum=0.5)),
    "pid": alx.methods.pid(1.0, 0.05, 0.5, smoothing=0.5),
    "user's": Ascent(),
    "nu_pi": alx.methods.nu_pi(1.0, 0.05, smoothing=0.5),
    "multiplicative": alx.methods.multiplicative(optax.sgd(0.03), smoothing=0.5),
    "restarts": alx.methods.lagrangian(optax.sgd(0.02), restarts=True),
    "rectified": alx.methods.rectified(0.02, update_examples=1),
}
ONE_SIDED = ["multiplicative", "restarts", "rectified"]
SMOOTH = [name for name in METHODS if name not in ("restarts", "rectified")]
SIGNED = [name for name in METHODS if name not in ONE_SIDED]


def for_each(names):
    """The published rules are marked slow here, as test_published.py checks them in the default run."""
    slow = "nu_pi", "multiplicative", "restarts"
    return pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n in slow)) for n in names])


def every_bound(name, shape=(), **settings):
    method = METHODS[name].replace(**settings)
    makers = [alx.at_most, alx.at_least, lambda b, **options: alx.between(b - 1, b + 1, **options)]
    makers += [] if name in ONE_SIDED else [alx.equal_to]
    return [make(0.0, shape=shape, method=method) for make in makers]


@pytest.mark.slow
@pytest.mark.parametrize("wrapped", [False, True], ids=["by hand", "constrained"])
@for_each(SMOOTH)
def test_it_finds_the_kkt_point(name, wrapped):
    duals = every_bound(name, 3)
    target = np.tile([2.0, -3.0, 0.5], (len(duals), 1))
    if wrapped:
        path, state = descend(
            alx.constrained(optax.sgd(0.05), list, duals), toward(target), jnp.zeros(target.shape), 4000
        )
        duals = state.duals
    else:
        path, duals = minimize(lambda x, _: (toward(target)(x), list(x)), 0 * target, duals, optax.sgd(0.05), 4000)
    close(path[-1], [[0, -3, 0], [2, 0, 0.5], [1, -1, 0.5], [0, 0, 0]][: len(duals)], 1e-3)
    close(
        np.array([dual.multiplier for dual in duals]),
        [[2, 0, 0.5], [0, 3, 0], [1, -2, 0], [2, -3, 0.5]][: len(duals)],
        1e-3,
    )
    report = alx.report(duals)
    assert report.feasible and not report.findings


@for_each(METHODS)
def test_state_is_stable_resumable_capped_and_never_nan(name):
    start = every_bound(name, max_multiplier=1e-6)
    step = jax.jit(lambda duals, g: alx.observe(duals, alx.penalty(duals, [g] * len(duals))[1])[0])
    duals = start
    for g in [3.0] * 50 + [np.nan, -np.inf]:
        duals = step(duals, g)
    chex.assert_tree_all_finite(duals)
    assert jax.tree.flatten(jax.tree.map(jax.typeof, duals)) == jax.tree.flatten(jax.tree.map(jax.typeof, start))
    np.testing.assert_allclose([dual.multiplier for dual in duals if dual.kind in ("at_most", "equal_to")], 1e-6, 1e-6)
    if name != "multiplicative":  # On a slack side its λ only decays.
        np.testing.assert_allclose([dual.multiplier for dual in duals[1:3]], [0, 1e-6], 1e-6)
    restored = serialization.from_bytes(start, serialization.to_bytes(duals))
    chex.assert_trees_all_equal(step(restored, -2.0), step(duals, -2.0))


@for_each(METHODS)
def test_a_bad_value_gives_a_bad_penalty_and_slope(name):
    for dual in every_bound(name):
        values = jnp.array([np.nan, np.inf, -np.inf])
        assert not np.isfinite(jax.vmap(lambda g, d=dual: jnp.stack([alx.penalty(d, g)[0], slope(d, g)]))(values)).any()


@pytest.mark.slow
@for_each(METHODS)
def test_indexed_and_weighted_states_agree_with_dense(name):
    values, order = np.random.default_rng(0).normal(0.5, size=(30, 3)), np.array([2, 0, 1])
    start = alx.at_most(0.0, shape=3, method=METHODS[name])
    dense = feed(start, values)
    close(
        feed(start, [alx.Measurement(v[order], index=order) for v in values]).multiplier,
        dense.multiplier,
        1e-5,
    )
    close(feed(start, [alx.Measurement(v, weight=8) for v in values]).multiplier, dense.multiplier, 1e-5)


@pytest.mark.parametrize("name", ONE_SIDED)
def test_a_one_sided_method_refuses_an_equality(name):
    with pytest.raises(ValueError, match="cannot hold an equality"):
        alx.equal_to(0.0, method=METHODS[name])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["pmap", "shard_map"])
def test_replicas_agree_with_one_device(mode):
    def run(duals, shards, axis_name="batch"):
        def step(duals, batch):
            violations = alx.penalty(duals, dict.fromkeys(duals, batch.mean(0)), axis_name=axis_name)[1]
            return alx.observe(duals, violations, axis_name=axis_name)[0], None

        return {name: dual.multiplier for name, dual in jax.lax.scan(step, duals, shards.swapaxes(0, 1))[0].items()}

    duals = {name: alx.between(-0.1, 0.1, shape=3, method=method) for name, method in METHODS.items()}
    values = np.random.default_rng(0).normal([0.6, 0.0, -0.6], size=(8, 20, 3))
    expected = run(duals, values, None)
    assert all(multiplier.any() for multiplier in expected.values())
    close(on_replicas(mode, run, duals, values), expected, 1e-5)


@for_each(SMOOTH)
def test_alternating_updates(name):
    def step(carry, _):
        def objective(x, dual):
            dual, _ = alx.observe(dual, alx.penalty(dual, x)[1])
            return 0.5 * (x - 2) ** 2 + alx.penalty(dual, x)[0], dual

        gradient, dual = jax.grad(objective, has_aux=True)(*carry)
        return (carry[0] - 0.05 * gradient, dual), None

    (x, dual), _ = jax.lax.scan(step, (0.0, alx.at_most(1.0, method=METHODS[name])), length=3000)
    close((x, dual.multiplier), (1, 1), 1e-3)


@pytest.mark.slow
@for_each(SIGNED)
def test_jaynes_die(name):
    def problem(logits, _):
        p = jax.nn.softmax(logits)
        return p @ jnp.log(p), p @ jnp.arange(1.0, 7.0)

    path, dual = minimize(problem, np.zeros(6), alx.equal_to(4.5, method=METHODS[name]), optax.sgd(0.3), 4000)
    close(jax.nn.softmax(path[-1]), [0.05435, 0.07877, 0.11416, 0.16545, 0.23977, 0.34749], 1e-4)
    close(dual.multiplier, -0.37105, 1e-4)


@pytest.mark.slow
@for_each(SIGNED)
def test_least_squares_matches_scipy(name):
    random = np.random.default_rng(1)
    a, b, c = random.normal(size=(20, 5)) / 20**0.5, random.normal(size=20), random.normal(size=(3, 5))

    def problem(x, _):
        return 0.5 * jnp.sum((a @ x - b) ** 2), (x.sum(), c @ x)

    constraints = [optimize.LinearConstraint(np.ones(5), 1, 1), optimize.LinearConstraint(c, ub=0.1)]
    exact = optimize.minimize(
        lambda x: 0.5 * np.sum((a @ x - b) ** 2),
        np.zeros(5),
        jac=lambda x: a.T @ (a @ x - b),
        hess=lambda x: a.T @ a,
        constraints=constraints,
        method="trust-constr",
        options={"gtol": 1e-12, "barrier_tol": 1e-12},
    )
    duals = alx.equal_to(1.0, method=METHODS[name]), alx.at_most(0.1, shape=3, method=METHODS[name])
    path, duals = minimize(problem, np.zeros(5), duals, optax.sgd(0.03), 8000)
    assert exact.v[1].max() > 0.01
    close(path[-1], exact.x, 1e-3)
    close(np.hstack([dual.multiplier for dual in duals]), np.hstack(exact.v), 1e-3)
