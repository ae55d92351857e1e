import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize

import alx
from tests.helpers import close, descend, toward, x64
from tests.projection.families import in_polytope


@jax.jit
def one_step(normals, room, step):
    """Where `step` ends, from 0, under normals·x ≤ room."""
    tx = alx.projected(optax.sgd(1.0), inequality=lambda x: normals @ x - room)
    x = jnp.zeros_like(step)
    return tx.update(-step, tx.init(x), x)


@pytest.mark.parametrize(("rows", "columns"), [(3, 6), (12, 4), (60, 10), (100, 150), (200, 65)])
def test_a_step_is_the_nearest_one_that_leaves_a_tenth_of_the_room(rows, columns):
    for seed in range(8):
        random = np.random.default_rng(seed)
        normals, step = random.normal(size=(rows, columns)), random.normal(size=columns)
        room = random.uniform(size=rows) * (seed % 2)
        # Lawson and Hanson's reduction of the least-distance problem to non-negative least squares.
        system, unit = np.vstack([-normals.T, normals @ step - 0.9 * room]), np.eye(columns + 1)[-1]
        residual = system @ optimize.nnls(system, unit)[0] - unit
        scales = 10 ** random.uniform(-4, 4, rows)
        update, state = one_step(scales[:, None] * normals, scales * room, step)
        close(update, step - residual[:-1] / residual[-1], 1e-3)
        assert state.unconverged == 0


def test_a_step_whose_square_underflows_does_not_stall_the_solve():
    for size in np.geomspace(1e-25, 1e-15, 11):
        assert one_step(np.ones((1, 2)), np.zeros(1), np.array([size, 0]))[1].unconverged == 0


def test_a_narrow_wedge_blocks_the_step():
    close(one_step(np.array([[1, 0.01], [-1, 0.01]]), np.zeros(2), np.array([0.0, 1.0]))[0], [0, 0], 1e-3)


@pytest.mark.parametrize("optimizer", [optax.sgd(0.1), optax.adam(0.05)], ids=["sgd", "adam"])
def test_it_leaves_a_boundary_and_slides_along_one(optimizer):
    tx = alx.projected(optimizer, inequality=lambda x: (x[0] - 1, x[1:] @ x[1:] - 1))
    path, state = descend(tx, toward([0.0, 3.0, 4.0]), [1.5, 0.0, -0.5], 600)
    close(path[-1], [0, 0.6, 0.8], 1e-4)
    assert path[:, 0].max() <= 1 + 1e-6 and np.linalg.norm(path[:, 1:], axis=1).max() <= 1 + 1e-5
    assert alx.report(state).constraints["projection"].status == "binding"


def test_inside_the_region_it_is_the_plain_optimizer():
    adam = optax.adam(0.05)
    path, state = descend(alx.projected(adam, inequality=lambda x: x - 10), toward([1.0, 2.0]), [0.0, 0.0], 50)
    close(path, descend(adam, toward([1.0, 2.0]), [0.0, 0.0], 50)[0], 1e-5)
    assert alx.report(state).constraints["projection"].status == "slack"


def test_weight_decay_can_pull_it_off_a_boundary():
    def solve(decay):
        inner = optax.chain(optax.add_decayed_weights(decay), optax.sgd(0.05))
        return descend(alx.projected(inner, inequality=lambda x: x - 1), toward(2.0), 1.0, 300)[0][-1]

    close(jax.vmap(solve)(jnp.array([0.5, 3.0])), [1, 0.5], 1e-4)


@pytest.mark.slow
def test_weight_decay_takes_it_from_the_vertex_of_the_loss_alone_to_the_right_face():
    """With a decay of d, the answer is the nearest point to target / (1 + d)."""

    @jax.jit
    def solve(normals, target, start):
        inner = optax.chain(optax.add_decayed_weights(3.0), optax.sgd(0.05))
        return descend(alx.projected(inner, inequality=lambda x: normals @ x - 1), toward(target), start, 300)[0][-1]

    for seed in range(20):
        random = np.random.default_rng(seed)
        normals, target = random.normal(size=(12, 4)), 3 * random.normal(size=4)
        start, answer = (in_polytope(point, normals, np.ones(12)) for point in (target, target / 4))
        close(solve(normals, target, start), answer, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [optax.sgd(0.1), optax.adam(0.05)], ids=["sgd", "adam"])
def test_one_bound_per_parameter(optimizer):
    target = np.random.default_rng(0).normal(size=2000)
    tx = alx.projected(optimizer, inequality=lambda x: (-x, 1e3 * (x - 1)))
    path, state = descend(tx, toward(target), jnp.full(2000, 2.0), 300)
    close(path[-1], target.clip(0, 1), 1e-3)
    assert path.min() > -1e-5 and path.max() < 1 + 1e-5 and not alx.report(state).findings


def test_the_simplex_mixes_an_equality_with_many_bounds():
    target = np.random.default_rng(0).normal(size=200) / 10
    shift = optimize.brentq(lambda t: np.maximum(target - t, 0).sum() - 1, -1, 1)
    tx = alx.projected(optax.sgd(0.2), lambda x: x.sum() - 1, inequality=jnp.negative)
    path, state = descend(tx, toward(target), jnp.zeros(200), 100)
    close(path[-1], np.maximum(target - shift, 0), 1e-4)
    assert not alx.report(state).findings


@pytest.mark.parametrize("copies", [1, 100], ids=["dense", "matrix-free"])
def test_contradictory_inequalities_settle_between(copies):
    tx = alx.projected(optax.adam(0.01), inequality=lambda x: (1 - x, x + 3))
    path, state = descend(tx, toward(5.0), jnp.full(copies, 4.0), 20)
    close(path[-1], np.full(copies, -1), 0.05)
    assert "contradictory" in str(alx.report(state))


@pytest.mark.slow
def test_momentum_carries_the_point_off_a_boundary_that_pushes_weakly():
    """The slope is −100 up to x = 0, then 1 as far as 0.5. Stopping at the first boundary misses the minimum at 2."""

    def loss(x):
        return jnp.where(x < -0.01, -100 * x, jnp.where(x < 0.5, x, (x - 2) ** 2))

    tx = alx.projected(optax.sgd(0.01, momentum=0.9), inequality=lambda x: jnp.stack([-x, x - 3]))
    close(descend(tx, loss, -5.0, 500)[0][-1], 2, 1e-3)


@pytest.mark.slow
def test_adam_does_not_cycle_between_two_curved_boundaries():
    """The Rosen-Suzuki problem, number 43 of Hock and Schittkowski, whose answer is (0, 1, 2, −1)."""
    squares = np.array([[1, 1, 2, 1], [1, 1, 1, 1], [1, 2, 1, 2], [2, 1, 1, 0]])
    slopes = np.array([[-5, -5, -21, 7], [1, -1, 1, -1], [-1, 0, 0, -1], [2, -1, 0, -1]])

    def rows(x):
        return squares @ x**2 + slopes @ x - np.array([0, 8, 10, 5])

    tx = alx.projected(optax.adam(0.3), inequality=lambda x: rows(x)[1:])
    with x64():
        close(descend(tx, lambda x: rows(x)[0], [0.0] * 4, 300)[0][-1], [0, 1, 2, -1], 1e-3)


def test_it_starts_where_a_slack_norm_has_no_gradient():
    centre = jnp.array([1.0, 0.0])
    tx = alx.projected(optax.sgd(0.1), inequality=lambda x: jnp.linalg.norm(x - centre) - 1)
    path, state = descend(tx, toward([4.0, 4.0]), centre, 100)
    close(path[-1], [1.6, 0.8], 1e-4)
    assert state.skipped == 0


@pytest.mark.slow
def test_it_stays_at_the_tip_of_a_cusp():
    """Hock and Schittkowski's problem 13, where the two binding rows become parallel."""
    tx = alx.projected(
        optax.adam(optax.cosine_decay_schedule(0.3, 5000)), inequality=lambda x: (x[1] - (1 - x[0]) ** 3, -x)
    )
    with x64():
        path, _ = descend(tx, toward([2.0, 0.0]), [-2.0, -2.0], 5000)
    errors = abs(np.asarray(path)[-1000:] - [1, 0]).max(1)
    assert np.median(errors) < 1e-4 and errors.max() < 0.05  # Once the rows are parallel, a step may slip past the tip.
