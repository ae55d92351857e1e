import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import alx
from tests.helpers import DEVICES, close, descend, mesh, p1, toward


@pytest.mark.slow
def test_it_takes_the_steps_of_value_and_grad():
    def step(carry, _):
        x, adam_state, dual, y, state = carry
        _, gradient, dual = alx.value_and_grad(p1)(x, dual, None)
        by_hand, adam_state = adam.update(gradient, adam_state)
        wrapped, state = tx.update(y - 2, state, y, value=p1(y, None)[0])
        return (x + by_hand, adam_state, dual, y + wrapped, state), (x, y)

    adam, dual, start = optax.adam(0.02), alx.at_most(1.0), jnp.zeros(())
    tx = alx.constrained(adam, lambda x: x, dual)
    first = start, adam.init(start), dual, start, tx.init(start)
    (_, _, dual, _, state), (expected, path) = jax.lax.scan(step, first, length=100)
    close((path, state.duals.multiplier), (expected, dual.multiplier), 1e-4)


@pytest.mark.slow
def test_cadence_and_loss_come_from_extra_arguments():
    duals = [
        alx.init(0.0),
        alx.at_most(0.0, method=alx.methods.rectified(update_examples=8)),
        alx.at_most(0.0),
    ]
    tx = alx.constrained(optax.sgd(0.0), lambda x, shift: [x + shift] * 3, duals)
    state, seen = tx.init(0.0), []
    for _ in range(2):
        _, state = tx.update(0.0, state, 0.0, constraint_args=(1.0,), num_examples=4, value=50.0)
        seen.append([dual.multiplier for dual in state.duals[:2]])
    close(np.array(seen), [[0.5, 0], [1, 0.5]])
    by_hand = alx.observe(alx.observe(duals[2], 1.0, loss=50.0)[0], 1.0, loss=50.0)[0]
    assert state.duals[2].multiplier == by_hand.multiplier


@pytest.mark.parametrize(("x", "gradient"), [(-1.0, 1.0), (0.0, 1.0), (4.0, np.nan)])
def test_a_bad_number_skips_the_step(x, gradient):
    tx = alx.constrained(optax.adam(0.1), jnp.sqrt, alx.at_most(1.0, multiplier_init=1.0))
    state = tx.init(x)
    update, after = tx.update(gradient, state, x)
    assert update == 0 and after.skipped == 1
    chex.assert_trees_all_equal(after._replace(skipped=state.skipped), state)


@pytest.mark.slow
def test_it_goes_around_projected():
    inner = alx.projected(optax.adam(optax.cosine_decay_schedule(0.05, 3000)), lambda x: x[0] + 2 * x[1])
    tx = alx.constrained(inner, lambda x: x[0] + 3 * x[2], alx.at_most(1.0))
    path, state = descend(tx, toward([3.0, 1.0, 1.0]), [0.0, 0.0, 0.0], 3000)
    normals, target = np.array([[1, 0, 3], [1, 2, 0]]), np.array([3, 1, 1])
    exact = np.linalg.solve(normals @ normals.T, normals @ target - [1, 0])
    close(path[-1], target - exact @ normals, 1e-3)
    close(state.duals.multiplier, exact[0], 1e-3)


@pytest.mark.parametrize("hide", [lambda tx: tx, lambda tx: optax.chain(optax.clip(1.0), tx)], ids=["bare", "chained"])
def test_inside_projected_it_is_refused(hide):
    inner = hide(alx.constrained(optax.sgd(0.1), jnp.sum, alx.at_most(1.0)))
    with pytest.raises(ValueError, match="Put it outside"):
        alx.projected(inner, jnp.sum).init(jnp.ones(2))


@pytest.mark.slow
def test_donation_spares_the_duals_and_dtypes_are_kept():
    dual, params = alx.at_most(0.0, multiplier_init=1.0), {"w": jnp.ones(2, jnp.bfloat16)}
    tx = alx.constrained(optax.sgd(1.0), lambda p: p["w"].sum(), dual)
    updates, _ = jax.jit(tx.update, donate_argnums=1)(params, tx.init(params), params)
    assert updates["w"].dtype == jnp.bfloat16 and updates["w"].tolist() == [-2, -2]
    assert dual.multiplier == 1


def test_integer_leaves_pass_through():
    params = {"w": jnp.ones(2), "rows": jnp.array([1])}
    tx = alx.constrained(optax.identity(), lambda p: p["w"][p["rows"]].sum(), alx.at_most(0.0, multiplier_init=2.0))
    grads = jax.grad(lambda p: p["w"].sum(), allow_int=True)(params)
    close(tx.update(grads, tx.init(params), params)[0], {"w": np.array([1, 3]), "rows": np.zeros(1)})


def test_the_optimizer_is_handed_the_penalised_objective():
    def update(grads, state, params, *, value, grad, value_fn, obj_fn, grad_fn, other):
        close((grads, grad, value, other), (7.0, 7.0, 10.0, 1.0))
        close((value_fn(2.0, scale=2), obj_fn(2.0), grad_fn(2.0, 0)), (10.0, 6.0, 6.0))
        return grads, state

    def loss(x, scale=1):
        return scale * x**2

    spy = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    tx = alx.constrained(spy, lambda x: x, alx.at_most(1.0, multiplier_init=2.0, method=alx.methods.lagrangian()))
    forms = {"value": 6.0, "grad": 5.0, "value_fn": loss, "obj_fn": loss, "grad_fn": lambda x, _: 2 * x}
    assert tx.update(5.0, tx.init(3.0), 3.0, other=1.0, **forms)[0] == 7


@pytest.mark.slow
def test_complex_parameters():
    def step(carry, _):
        z, state = carry
        update, state = tx.update(z - (3 + 4j), state, z)
        return (z + update, state), None

    tx, start = alx.constrained(optax.sgd(0.02), lambda z: abs(z) ** 2, alx.at_most(1.0)), jnp.complex64(0.1)
    (z, _), _ = jax.lax.scan(step, (start, tx.init(start)), length=2000)
    close([z.real, z.imag], [0.6, 0.8], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("varying", [True, False])
def test_under_shard_map_it_takes_the_one_device_step(varying):
    def step(w, x, axis_name=None):
        dual = alx.at_most(0.0, multiplier_init=2.0)
        tx = alx.constrained(optax.sgd(1.0), lambda w, x: jnp.mean(x @ w), dual, axis_name=axis_name)
        state = tx.init(w)
        point = w + 0 * x[0] if varying else w  # Typed as varying, in a way that every JAX has.
        return tx.update(w, state, point, constraint_args=(x,))[0]

    w, x = jnp.array([1.0, -1.0]), np.arange(4.0 * DEVICES, dtype=np.float32).reshape(-1, 2)
    specs = {"mesh": mesh(), "in_specs": (jax.P(), jax.P("batch")), "out_specs": jax.P()}
    close(jax.jit(jax.shard_map(lambda w, x: step(w, x, "batch"), **specs))(w, x), -w - 2 * x.mean(0))


def test_the_wrappers_bound_holds_and_an_edit_of_the_states_is_refused():
    @jax.jit
    def train(x, state):
        def step(carry, _):
            x, state = carry
            update, state = tx.update(x - 3, state, x)
            return (x + update, state), None

        return jax.lax.scan(step, (x, state), length=1500)[0]

    def with_bound(state, bound):
        return state._replace(
            inner_state=state.inner_state._replace(duals=state.inner_state.duals.replace(bound=bound))
        )

    tx = optax.inject_hyperparams(lambda bound: alx.constrained(optax.sgd(0.05), lambda x: x, alx.at_most(bound)))(2.0)
    x, state = train(jnp.zeros(()), tx.init(jnp.zeros(())))
    close(x, 2, 1e-3)
    state.hyperparams["bound"] = jnp.ones(())
    x, state = train(x, state)
    close((x, state.inner_state.duals.bound), (1.0, 1.0), 1e-3)
    with pytest.raises(ValueError, match="Build it again with the new ones"):
        train(x, with_bound(state, 1.5))


def test_refusals():
    tx = alx.constrained(optax.sgd(0.1), jnp.sum, alx.at_most(1.0))
    with pytest.raises(ValueError, match=r"params is None.*update\(grads, opt_state, params\)"):
        tx.update(1.0, tx.init(1.0))
    with pytest.raises(TypeError, match=r"constraint_args=\(batch,\)"):
        tx.update(1.0, tx.init(1.0), 1.0, constraint_args=jnp.ones(2))
    with pytest.raises(TypeError, match="constraint_fn must be a function"):
        alx.constrained(optax.sgd(0.1), alx.at_most(1.0), jnp.sum)


def test_a_wrapper_that_is_built_again_takes_up_a_cap_a_schedule_and_another_optimizer():
    def after_two_steps(bound=0.0, rate=1.0, **cap):
        dual = alx.at_most(bound, method=alx.methods.lagrangian(optax.sgd(rate), **cap))
        update = jax.jit(alx.constrained(optax.sgd(0.0), lambda x: x, dual).update)
        return update(0.0, update(0.0, first, 5.0)[1], 5.0)[1].duals

    first = alx.constrained(optax.sgd(0.0), lambda x: x, alx.at_most(0.0, method=alx.methods.lagrangian())).init(5.0)
    assert after_two_steps(max_multiplier=0.5).multiplier == 0.5
    assert after_two_steps(rate=2.0).multiplier == 20
    scheduled = after_two_steps(optax.linear_schedule(4.0, 0.0, 4))
    assert (scheduled.bound, scheduled.multiplier) == (2, 1 + 2)


def test_a_schedule_may_be_built_from_a_hyperparameter_at_every_step():
    def make(end):
        dual = alx.at_most(optax.linear_schedule(3.0, end, 4), method=alx.methods.pid())
        return alx.constrained(optax.sgd(0.1), jnp.sum, dual)

    assert descend(optax.inject_hyperparams(make)(1.0), toward([2.0]), [0.0], 5)[1].inner_state.duals.bound == 1


@pytest.mark.parametrize(
    "at_most",
    [alx.at_most, lambda b: alx.at_most(1.0).replace(bound=b), lambda b: alx.at_most(b).replace(multiplier=1.0)],
)
def test_a_bound_that_inject_hyperparams_has_rounded_is_refused(at_most):
    def make(bound):
        return alx.constrained(optax.sgd(0.1), jnp.sum, at_most(bound))

    params = jnp.ones(2, jnp.bfloat16)
    with pytest.raises(TypeError, match="hyperparam_dtype=jnp.float32"):
        optax.inject_hyperparams(make)(0.999).init(params)
    tx = optax.inject_hyperparams(make, hyperparam_dtype=jnp.float32)(0.999)
    close(tx.update(params, tx.init(params), params)[1].inner_state.duals.bound, 0.999)


def test_extra_arguments_reach_an_optimizer_inside_multi_steps():
    scaled = optax.GradientTransformationExtraArgs(
        optax.init_empty_state, lambda grads, state, params, *, factor, **_: (factor * grads, state)
    )
    tx = alx.constrained(optax.MultiSteps(scaled, 1), jnp.sum, alx.init(5.0))
    assert tx.update(jnp.ones(()), tx.init(jnp.ones(())), jnp.ones(()), factor=3.0)[0] == 3
