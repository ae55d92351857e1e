"""`project_gradient`, on the dense and the matrix-free path."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import linalg

import alx
from tests.helpers import close, descend, optimised, toward


@jax.jit
def project(normals, gradient):
    tx = alx.project_gradient(lambda x, normals: (normals * x[None]).sum(1))
    x = jnp.zeros_like(gradient)
    return tx.update(gradient, tx.init(x), x, constraint_args=(normals,))[0]


def exact(normals, gradient):
    null = linalg.null_space(normals / np.linalg.norm(normals, axis=1, keepdims=True), 1e-9)
    return null @ (null.T @ gradient)


@pytest.mark.parametrize(("rows", "columns"), [(1, 7), (5, 7), (100, 300)])
def test_invariants(rows, columns):
    for seed in range(5):
        random = np.random.default_rng(seed)
        normals, gradient = random.normal(size=(rows, columns)), random.normal(size=columns)
        projected = project(normals, gradient)
        close(projected, exact(normals, gradient), 1e-4)
        close(normals @ projected / columns**0.5, np.zeros(rows), 1e-4)
        close(project(normals, projected), projected, 1e-4)
        close(project(normals * 10 ** random.uniform(-6, 6, (rows, 1)), gradient), projected, 1e-4)
        close(project(np.vstack([normals, -3 * normals]), gradient), projected, 1e-4)


@pytest.mark.parametrize("size", [0, 1e-20, 1e-5, 1e20])
@pytest.mark.parametrize("rows", [1, 80])
def test_the_size_of_a_normal_does_not_matter(size, rows):
    normals = np.kron(np.eye(rows), [[1, 1]])
    gradient = np.tile([1.0, 3.0], rows)
    close(project(size * normals, gradient), np.tile([-1, 1], rows) if size else gradient, 1e-4)


@pytest.mark.parametrize(
    "normals",
    [
        [[1, 0, 0], [1, 1, 0]],
        [[1, 0, 0], [1, 1, 0], [1, 0, 0]],
        [[1, 0, 0], [0, 1e-4, 0]],
        [[0, 0, 0], [1, 0, 0], [1, 1, 0]],
    ],
)
def test_several_normals_are_removed_together(normals):
    close(project(np.array(normals, float), np.array([1.0, 2, 3])), [0, 0, 3])


def test_nearly_parallel_normals_in_a_million_dimensions():
    u, w, rest = np.linalg.qr(np.random.default_rng(0).normal(size=(10**6, 3)))[0].T
    assert np.linalg.norm(project(np.array([u, u + 1e-4 * w]), u + w + rest) - rest) < 1e-3


@pytest.mark.parametrize("rows", [1, 3])
def test_a_million_equal_terms_add_up_without_drift(rows):
    close(project(np.ones((rows, 10**6)), np.ones(10**6)), np.zeros(10**6), 1e-6)


@pytest.mark.parametrize(("size", "repeats"), [(2, 1), (2, 5), (100, 1)], ids=["wide", "tall", "matrix-free"])
def test_a_constraint_with_only_a_reverse_derivative(size, repeats):
    square = jax.custom_vjp(jnp.square)
    square.defvjp(lambda x: (x**2, x), lambda x, cotangent: (2 * x * cotangent,))
    tx = alx.project_gradient(lambda x: [square(x).sum(1) - 25] * repeats)
    x = np.tile([3.0, 4.0], (size, 1))
    updates, _ = jax.jit(tx.update)(np.tile([7.0, 1.0], (size, 1)), tx.init(x), x)
    close(updates, np.tile([4, -3], (size, 1)), 1e-5)


def test_it_chains_into_projected_gradient_descent():
    tx = optax.chain(alx.project_gradient(lambda x: x[0] + 2 * x[1]), optax.sgd(0.1))
    close(descend(tx, toward([3.0, 1.0]), [0.0, 0.0], 200)[0][-1], [2, -1], 1e-5)


@pytest.mark.slow
def test_any_pytree_of_any_numbers():
    params = {"a": [1, np.float64(2)], "b": (np.zeros((1, 1)), None), "unread": jnp.ones(2, jnp.bfloat16)}
    grads = {"a": [3, 1.0], "b": (np.full((1, 1), 2), None), "unread": jnp.ones(2, jnp.bfloat16)}
    tx = alx.project_gradient(lambda p: {"sum": p["a"][0] + p["a"][1], "b": p["b"]})
    updates, state = tx.update(grads, tx.init(params), params)
    close(updates, {"a": [1, -1], "b": (np.zeros((1, 1)), None), "unread": np.ones(2)})
    assert updates["unread"].dtype == jnp.bfloat16 and state.residual == 3


def test_orthogonal_and_repeated_rows_need_one_iteration():
    def constraints(p):
        return 1e3 * ((p["rows"] ** 2).sum(1) - 1), p["w"].T @ p["w"] - jnp.eye(16)

    random = np.random.default_rng(0)
    params = {"rows": random.normal(size=(100, 4)), "w": np.linalg.qr(random.normal(size=(32, 16)))[0]}
    grads = jax.tree.map(lambda x: random.normal(size=x.shape), params)
    tx = alx.project_gradient(constraints, max_iterations=1)
    updates, state = jax.jit(tx.update)(grads, tx.init(params), params)
    w, g = params["w"], grads["w"]
    close(updates["w"], g - w @ (w.T @ g + g.T @ w) / 2, 1e-5)
    assert state.unconverged == 0


def test_a_solve_that_runs_out_of_iterations_is_reported():
    tx = alx.project_gradient(jnp.diff, max_iterations=3)
    x = jnp.zeros(200)
    _, state = jax.jit(tx.update)(jnp.arange(200.0), tx.init(x), x)
    assert alx.metrics(state)["projection/unconverged"] == 1
    assert "did not converge" in str(alx.report(state))


def test_many_constraints_take_a_few_copies_of_the_parameters():
    tx, w = (
        alx.projected(optax.sgd(0.1), lambda w: (w**2).sum(1) - 1),
        jax.ShapeDtypeStruct((16_384, 512), jnp.float32),
    )
    memory = optimised(jax.jit(tx.update).lower(w, tx.init(w), w)).memory_analysis()
    assert memory.temp_size_in_bytes < 12 * 4 * 16_384 * 512


def test_a_problem_too_large_is_refused_with_its_size():
    tx, w = alx.project_gradient(lambda w: w.T @ w), jax.ShapeDtypeStruct((4, 100_000), jnp.float32)
    with pytest.raises(ValueError, match="10,000,000,000 constraints on 400,000 parameters"):
        jax.eval_shape(tx.update, w, tx.init(w), w)


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="the XLA of JAX 0.7 fuses less")
def test_one_constraint_on_every_parameter_takes_five_copies_of_them():
    """The normal, the gradient, the step and its trial, and the old state until the update is found finite."""
    tx = alx.projected(optax.adam(1e-3), lambda p: optax.tree.norm(p, squared=True) - 1)
    params = [jax.ShapeDtypeStruct((1024, 1024 + i), jnp.float32) for i in range(4)]

    def step(params, state):
        updates, state = tx.update([jnp.cos(w) for w in params], state, params)
        return optax.apply_updates(params, updates), state

    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, jax.eval_shape(tx.init, params))
    memory = optimised(lowered).memory_analysis()
    assert memory.temp_size_in_bytes < 5.5 * 4 * sum(w.size for w in params)


def test_a_step_whose_length_overflows_does_not_stay_in_the_momentum():
    tx, w = alx.projected(optax.sgd(0.1, momentum=0.9), lambda w: w[0] - 1), jnp.ones(2)
    update = jax.jit(tx.update)
    step, state = update(jnp.array([0.0, 1.0]), update(jnp.array([0.0, 1e30]), tx.init(w), w)[1], w)
    assert state.skipped == 1
    close(step, [0, -0.1])
