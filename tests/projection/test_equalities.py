import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import alx
from tests.helpers import close, descend, toward


def sphere(x):
    return x @ x - 1


def test_adam_finds_the_constrained_optimum():
    tx = alx.projected(optax.adam(0.05), lambda x: x[0] + 2 * x[1])
    path, state = descend(tx, toward([3.0, 1.0]), [0.0, 0.0], 500)
    close(path[-1], [2, -1], 1e-4)
    report = alx.report(state)
    assert report.feasible and not report.findings


@pytest.mark.parametrize("rate", [0.01, 1.0])
def test_a_sphere_holds_under_noise_however_long_the_steps(rate):
    tx = alx.projected(optax.sgd(rate), sphere)

    def step(carry, noise):
        update, state = tx.update(noise, carry[1], carry[0])
        return (carry[0] + update, state), jnp.linalg.norm(carry[0] + update)

    x = jnp.full(100, 0.1)
    (end, state), norms = jax.lax.scan(step, (x, tx.init(x)), np.random.default_rng(0).normal(size=(10_000, 100)))
    close(norms, np.ones(10_000), 1e-4)
    assert abs(end @ x) < 0.5 and not alx.report(state).findings


def test_infeasible_starts():
    run = jax.jit(lambda x: descend(alx.projected(optax.sgd(0.1), sphere), lambda x: 0 * x[0], x, 10))
    for start in (2.0, 1e-4, 1e4):
        path, _ = run(jnp.array([start, 0]))
        close(path[-1], [1, 0], 1e-5)
        assert path.max() <= max(start, 1.5)
    path, state = run(jnp.zeros(2))
    chex.assert_tree_all_finite((path, state))
    assert alx.report(state).feasible is False


def test_where_newton_diverges():
    close(descend(alx.projected(optax.sgd(0.1), jnp.arctan), toward(2.0), 2.0, 10)[0][-1], 0)


@pytest.mark.parametrize("mask", [{"frozen": False, "free": True}, lambda p: {name: name == "free" for name in p}])
def test_masked_parameters_never_move(mask):
    inner = optax.adamw(0.1, weight_decay=0.5)
    tx = alx.projected(inner, lambda p: p["frozen"]["a"] + p["free"] - 3, mask=mask)
    path, _ = descend(tx, lambda p: p["frozen"]["a"], {"frozen": {"a": jnp.ones(())}, "free": jnp.zeros(())}, 3)
    assert path["frozen"]["a"].tolist() == [1, 1, 1]
    close(path["free"], [2, 2, 2])


@pytest.mark.parametrize(
    ("equality", "gradient"),
    [(lambda x: jnp.log(x[0] - 1), 1.0), (lambda x: jnp.sqrt(x[0]), 1.0), (jnp.sum, np.nan), (jnp.sqrt, 1.0)],
    ids=["value", "normal", "gradient", "matrix-free"],
)
def test_a_bad_number_skips_the_step(equality, gradient):
    tx, x = alx.projected(optax.adam(0.1), equality), jnp.zeros(100)
    update, state = jax.jit(tx.update)(jnp.full(100, gradient), tx.init(x), x)
    assert not update.any()
    chex.assert_trees_all_equal(state, tx.init(x).replace(skipped=1))
    assert "skipped 1 steps" in str(alx.report(state))


def test_a_step_out_of_the_constraints_domain_is_shortened():
    tx = alx.projected(optax.sgd(2.0), lambda x: jnp.log(x[0]) - x[1])
    path, state = descend(tx, lambda x: 3 * x[0], [1.0, 0.0], 5)
    assert state.skipped == 0 and 0 < path[-1, 0] < 0.2
    close(np.log(path[:, 0]), path[:, 1], 1e-3)


@pytest.mark.parametrize("copies", [1, 100], ids=["dense", "matrix-free"])
def test_contradictory_equalities_settle_between(copies):
    tx = alx.projected(optax.adam(0.01), lambda x: (x - 1, x + 3))
    path, state = descend(tx, toward(5.0), jnp.zeros(copies), 20)
    close(path[-1], np.full(copies, -1), 1e-3)
    report = alx.report(state)
    assert report.feasible is False and "contradictory" in str(report)


def test_circles_that_do_not_meet():
    tx = alx.projected(optax.adam(0.01), lambda x: [jnp.linalg.norm(x - jnp.array([c, 0])) - 1 for c in (-2.0, 2.0)])
    path, state = descend(tx, toward([0.0, 3.0]), [0.5, 1.0], 200)
    close(path[-1], [0, 0], 0.05)
    assert alx.report(state).feasible is False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("equality", "shape"),
    [(lambda w: (w**2).sum(1) - 1, (512, 16)), (lambda w: w.T @ w - jnp.eye(16), (64, 16))],
    ids=["unit rows", "orthogonal"],
)
def test_thousands_of_constraints_reach_the_closed_form(equality, shape):
    start, target = np.random.default_rng(0).normal(size=(2, *shape))
    u, _, vt = np.linalg.svd(target, full_matrices=False)
    nearest = u @ vt if shape == (64, 16) else target / np.linalg.norm(target, axis=1, keepdims=True)
    adam = optax.adam(optax.cosine_decay_schedule(0.1, 400))  # At a constant rate it keeps leaving the answer.
    path, state = descend(alx.projected(adam, equality), toward(target), jnp.asarray(start), 400)
    assert abs(jax.vmap(equality)(path[10:])).max() < 1e-4
    close(path[-1], nearest, 2e-3)
    assert not alx.report(state).findings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "gradient"),
    [(jnp.bfloat16, jnp.bfloat16), (jnp.float32, jnp.bfloat16), (jnp.bfloat16, jnp.float32)],
)
def test_mixed_precision(stored, gradient):
    tx, x = alx.projected(optax.adam(0.01), sphere), jnp.full(1024, 1 / 32, stored)

    def step(carry, noise):
        update, state = tx.update(noise, carry[1], carry[0])
        assert update.dtype == gradient
        return (optax.apply_updates(carry[0], update), state), None

    (end, state), _ = jax.lax.scan(step, (x, tx.init(x)), jax.random.normal(jax.random.key(0), (50, 1024), gradient))
    assert abs(sphere(end.astype(float))) < (2**-7 if stored == jnp.bfloat16 else 1e-3)
    assert not np.array_equal(end, x)
    report = alx.report(state)
    assert report.feasible and not report.findings


def test_matrix_products_ask_for_full_precision():
    tx, w = alx.projected(optax.sgd(0.1), lambda w: w.T @ w - jnp.eye(12)), jnp.ones((12, 12))
    products = [
        line for line in jax.jit(tx.update).lower(w, tx.init(w), w).as_text().splitlines() if "dot_general" in line
    ]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.slow
def test_eager_steps_match_jitted_ones_which_trace_once_and_donate():
    tx, x = alx.projected(optax.adam(0.1), sphere), jnp.array([2.0, 1.0])
    jitted = jax.jit(chex.assert_max_traces(lambda *args: tx.update(*args), n=1), donate_argnums=1)
    eager_state, state = tx.init(x), tx.init(x)
    for _ in range(3):
        eager, eager_state = tx.update(jnp.ones(2), eager_state, x)
        update, state = jitted(jnp.ones(2), state, x)
        close(eager, update, 1e-5)
        x += update


def test_vmap_sweeps_a_constraint():
    def solve(radius):
        return descend(alx.projected(optax.sgd(0.1), lambda x: x @ x - radius**2), toward([3.0, 4.0]), [1.0, 0.0], 200)[
            0
        ][-1]

    close(jax.vmap(solve)(jnp.array([1.0, 2.0])), [[0.6, 0.8], [1.2, 1.6]], 1e-4)


def test_a_learning_rate_after_the_wrapper_is_named():
    tx = optax.chain(alx.projected(optax.scale_by_adam(), sphere), optax.scale(-0.01))
    report = alx.report(descend(tx, toward([3.0, 4.0]), [1.0, 0.0], 100)[1])
    assert not report.feasible and "Put the learning rate" in str(report)


def update_with(tx, params=(1.0, 1.0), grads=(1.0, 1.0)):
    return tx.update(grads, tx.init(grads), params)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: alx.projected(optax.lbfgs(), sphere).init(jnp.ones(2)), "line search"),
        (lambda: alx.projected(optax.sgd(0.1)), "both None"),
        (lambda: alx.projected(sum, optax.sgd(0.1)), "equality must be a function"),
        (lambda: alx.projected(optax.adam, sum), "optimizer must be an Optax transformation"),
        (lambda: update_with(alx.project_gradient(sum), params=None), "params is None"),
        (
            lambda: update_with(alx.project_gradient(sum), params=(1.0, np.ones(2))),
            "gradient must match params",
        ),
        (lambda: update_with(alx.project_gradient(sum), params=(1j, 1.0)), "complex"),
        (lambda: update_with(alx.project_gradient(lambda x: x[0] == 1)), "not a comparison"),
        (
            lambda: update_with(alx.project_gradient(lambda x: x[0], mask=(False, True))),
            "a parameter that may move",
        ),
        (lambda: update_with(alx.project_gradient(sum, mask={"a": True})), "mask must be a prefix"),
        (lambda: update_with(alx.project_gradient(sum, mask=np.ones(2))), "one Python bool per leaf"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_coarse_storage_does_not_excuse_a_far_landing():
    tx, w = alx.projected(optax.sgd(0.1), sphere), jnp.array([3, 4], jnp.bfloat16)
    _, state = jax.jit(tx.update)(w, tx.init(w), w)
    assert state.residual < 0.05 or not alx.report(state)
