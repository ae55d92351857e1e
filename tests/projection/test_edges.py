"""Boundaries that a loss cannot touch, and what the report says of each constraint."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import alx
from tests.helpers import close, descend, toward

STEPS = 5000
ADAM = optax.adam(optax.cosine_decay_schedule(0.01, STEPS))


def on_simplex(loss, size):
    tx = alx.projected(ADAM, lambda p: p.sum() - 1, inequality=jnp.negative)
    return descend(tx, loss, jnp.full(size, 1 / size), STEPS)


def test_a_logarithm_is_not_thrown_against_the_edge_of_its_simplex():
    shares = np.float32([0.9, 0.09, 0.009, 0.001])
    path, state = on_simplex(lambda p: -shares @ jnp.log(p), 4)
    np.testing.assert_allclose(path[-1], shares, 0.01)
    assert path.min() > 1e-6 and alx.report(state).feasible and not alx.report(state).findings


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 100], ids=["dense", "matrix-free"])
def test_no_step_lands_on_zero_where_an_entropy_has_no_gradient(size):
    energies = jnp.linspace(0, 60, size)
    path, state = on_simplex(lambda p: p @ (energies + jnp.log(p)), size)
    assert path.min() > 0 and state.skipped == 0
    close(path[-1], jax.nn.softmax(-energies), 1e-3)
    assert alx.report(state).feasible and not alx.report(state).findings


def test_no_absolute_distance_decides_what_is_met():
    """The two planes are 5% apart, near the origin or far from it, beside a constraint of another size."""

    @jax.jit
    def train(scale, origin, second):
        def equality(w):
            return {"planes": scale * (w[0] - origin) - jnp.array([1, second]), "sphere": w[1:] @ w[1:] - 1}

        return descend(alx.projected(optax.adam(0.1), equality), toward(2.0), jnp.array([origin, 1, 0]), 20)[1]

    for scale, origin in [(1e4, 0.0), (1.0, 0.0), (1e-6, 0.0), (1e-2, 1e4)]:
        report = alx.report(train(scale, origin, 1.05))
        assert report.constraints["projection/planes"].status == "violated"
        assert alx.report(train(scale, origin, 1.0)).feasible
    report = alx.report(train(1e6, 0.0, 50.0))
    assert report.feasible is False and report.constraints["projection/planes"].value == pytest.approx(24.5)


def test_each_named_constraint_has_a_row_with_its_own_bound():
    tx = alx.projected(
        optax.sgd(0.1),
        lambda x, cap: {"sum": x.sum() - 1},
        inequality=lambda x, cap: {"cap": x[0] - cap, "floors": [-5 - x[1], -5 - x[2]], "ünmet": 0 * x[0] + 2},
    )

    def step(carry, _):
        update, state = tx.update(carry[0] - jnp.array([3.0, 0, 0]), carry[1], carry[0], constraint_args=(0.5,))
        return (carry[0] + update, state), None

    x = jnp.zeros(3)
    assert alx.report(tx.init(x)).constraints["projection"].bound == "== 0, <= 0"
    state = jax.lax.scan(step, (x, tx.init(x)), length=30)[0][1]
    assert alx.report(state, tolerance={"projection": 1e-3, "projection/ünmet": 3}).feasible
    rows = alx.report(state).constraints
    assert {name: (row.bound, row.status, round(row.value, 4)) for name, row in rows.items()} == {
        "projection/sum": ("== 0", "binding", 0),
        "projection/cap": ("<= 0", "binding", 0),
        "projection/floors/0": ("<= 0", "slack", 0),
        "projection/floors/1": ("<= 0", "slack", 0),
        "projection/ünmet": ("<= 0", "violated", 2),
    }
