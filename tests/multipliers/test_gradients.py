import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import alx
from tests.helpers import MODES, close, mesh, minimize, on_replicas, p1

W = jnp.array([0.6, 0.8])


class Listener(alx.methods.Method):
    """Dual ascent, which keeps the latest reading."""

    reads_gradients = True

    def init_shared(self):
        return alx.read_gradients(0.0, 0.0)._replace(taken=jnp.array(False))

    def read(self, shared, reading):
        return reading

    def update(self, multiplier, memory, feedback):
        return multiplier + 0.1 * feedback.violation, memory


def read_ratio(dual):
    return dual.shared_memory.ratio


def test_it_is_penalty_grad_and_observe():
    method = alx.methods.phr()
    duals = {"a": alx.at_most(0.1, method=method, multiplier_init=2), "b": alx.between(0, 0.1, shape=3, method=method)}

    def terms(w, shift):
        rows = alx.Measurement(w + shift, surrogate=w**2, index=jnp.array([2, 0]))
        return jnp.sum(w**3), {"a": w @ w, "b": rows}, "aux"

    def objective(w):
        loss, values, _ = terms(w, 1.0)
        penalty, violations = alx.penalty(duals, values)
        return loss + penalty, violations

    (loss, aux), gradient, after = alx.value_and_grad(terms, has_aux=True)(W, duals, 1.0)
    expected, violations = jax.grad(objective, has_aux=True)(W)
    close((loss, gradient, after), (0.728, expected, alx.observe(duals, violations, loss=0.728)[0]))
    assert aux == "aux"


def test_a_loss_with_a_surrogate_and_the_cadence():
    step = jax.jit(alx.value_and_grad(lambda w: (alx.Measurement(7.0, surrogate=3 * w), w)))
    loss, gradient, dual = step(2.0, alx.init(1.0), num_examples=4, update_examples=8)
    close((loss, gradient, dual.multiplier), (7, 3.5, 0))
    close(step(2.0, dual, num_examples=4, update_examples=8)[2].multiplier, 0.5)


@pytest.mark.slow
def test_at_a_kkt_point_each_reading_is_its_multiplier():
    @jax.custom_vjp
    def square(x):
        return x**2

    square.defvjp(lambda x: (x**2, x), lambda x, g: (2 * x * g,))

    def terms(p):
        loss = jnp.sum((p["w"] - 2 * W) ** 2) / 2 + 3 * p["b"].astype(float) + 1e3 * p["free"]
        return loss, [square(p["w"]).sum(), p["b"], p["b"]]

    params = {"w": W, "b": jnp.bfloat16(1), "free": 0.0, "rows": jnp.arange(2)}
    duals = [alx.at_most(1.0, method=Listener()), alx.at_least(1.0, method=Listener()), alx.init(1.0)]
    _, gradient, duals = jax.jit(alx.value_and_grad(terms))(params, duals)
    close([read_ratio(dual) for dual in duals[:2]], [0.5, 3])
    assert gradient["b"].dtype == jnp.bfloat16 and duals[0].shared_memory.opposition == 1


@pytest.mark.slow
def test_a_step_built_by_hand_takes_the_same_reading():
    dual, value = alx.at_most(0.5, shape=2, method=Listener()), lambda w: w**3
    p, q = 3 * W, jax.grad(lambda w: alx.pressure(dual, value(w)))(W)
    by_hand, _ = alx.observe(dual, value(W) - 0.5, loss=1.5, reading=alx.read_gradients(p, q))
    close(by_hand, alx.value_and_grad(lambda w: (1.5 * (w @ w), value(w)))(W, dual)[2])
    close(read_ratio(by_hand), 1 / 0.8)  # Only the second element is broken: 3w / 3w².


def test_gradients_that_share_no_parameter_give_no_read_ratio():
    close(alx.read_gradients(jnp.array([1.0, 0]), jnp.array([0, 1.0]))[:2], (0, 0))


@pytest.mark.parametrize(("method", "expected"), [(alx.methods.auto(), range(40, 70)), (alx.methods.pid(), [0])])
def test_readings_are_rare_and_only_for_methods_that_use_them(method, expected):
    passes = []

    @jax.custom_vjp
    def counted(x):
        return x

    def backward(_, g):
        return (jax.experimental.io_callback(lambda g: passes.append(0) or g, jax.typeof(g), g),)

    counted.defvjp(lambda x: (x, None), backward)
    dual = alx.at_most(1.0, method=method)
    jax.block_until_ready(minimize(lambda x, e: p1(counted(x), e), 0.0, dual, optax.sgd(0.01), 3000, path="gradients"))
    assert (len(passes) - 3000) // 3 in expected


def train(duals, batch, axis_name=None, vary=lambda w: w):
    def terms(w, x):
        values = {"mean": (x @ w).mean(), "gap": alx.rates.demographic_parity(x @ w, x[:, 0] > 0)}
        return jnp.mean((x @ w - 2) ** 2), values

    def step(carry, _):
        w, duals = carry
        loss, gradient, duals = alx.value_and_grad(terms, axis_name=axis_name)(vary(w), duals, batch)
        return (w - 0.05 * gradient, duals), loss

    (w, duals), losses = lax.scan(step, (W, duals), length=12)
    return w, losses, [(dual.multiplier, *jax.tree.leaves(dual.shared_memory)) for dual in duals.values()]


AT_ONCE = alx.methods.auto(approach_steps=0)
DUALS = {"mean": alx.at_most(0.1, method=AT_ONCE), "gap": alx.between(-0.1, 0.1, method=AT_ONCE)}
BATCH = np.random.default_rng(0).normal(0.5, size=(16, 2)).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [pytest.param(m, marks=[] if m == "shard_map" else pytest.mark.slow) for m in MODES])
def test_replicas_reproduce_one_device(mode):
    expected = train(DUALS, BATCH)
    assert all(multiplier for multiplier, *_ in expected[2])
    close(on_replicas(mode, lambda duals, x: train(duals, x, "batch"), DUALS, BATCH), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_parameters_stay_sharded_and_read_the_same(kind):
    step = jax.jit(alx.value_and_grad(lambda w: (jnp.sum(jnp.cos(w)), jnp.sum(w**2))))
    w = np.random.default_rng(0).uniform(size=(8, 6)).astype(np.float32)
    expected = step(w, alx.at_most(1.0))
    with jax.set_mesh(mesh(kind=kind)):
        found = step(jax.device_put(w, jax.P("batch")), alx.at_most(1.0))
    assert not found[1].is_fully_replicated
    close(found, expected, 1e-5)


@pytest.mark.parametrize(
    ("terms", "has_aux", "message"),
    [
        (lambda w: w, False, r"must return \(loss, values\)"),
        (lambda w: (w, w, w), False, "set has_aux"),
        (lambda w: (w, w), True, r"\(loss, values, aux\)"),
        (lambda w: (jnp.ones(2), w), False, "The loss must be a single number"),
    ],
)
def test_refusals(terms, has_aux, message):
    with pytest.raises((TypeError, ValueError), match=message):
        alx.value_and_grad(terms, has_aux)(1.0, alx.at_most(1.0))


def test_terms_is_traced_once_and_may_return_what_is_no_array():
    calls = []

    def terms(w):
        calls.append(w)
        return w @ w, w.sum(), {"label": "text", "w": w}

    @jax.jit
    def step(w, dual):
        (_, aux), gradient, dual = alx.value_and_grad(terms, has_aux=True)(w, dual)
        assert aux["label"] == "text"
        return aux["w"], gradient, dual

    w, gradient, dual = step(jnp.ones(2), alx.at_most(1.0, multiplier_init=0.5, method=Listener()))
    assert len(calls) == 1
    close((w, gradient, read_ratio(dual)), (np.ones(2), np.full(2, 2.5), 2))


def test_the_classic_controller_updates_at_every_step_unless_told_when():
    step = alx.value_and_grad(lambda w: (w, w))
    close(step(2.0, alx.init(1.0))[2].multiplier, 0.5)
    assert (
        step(2.0, alx.init(1.0), force=False)[2].multiplier
        == step(2.0, alx.init(1.0), update_examples=0)[2].multiplier
        == 0
    )
    assert alx.observe(alx.init(1.0), 1.0)[0].multiplier == 0


def test_other_keywords_reach_terms():
    step = alx.value_and_grad(lambda w, *, train: (w * (3 if train else 1), w))
    assert step(2.0, alx.init(5.0), train=True, num_examples=4)[:2] == (6, 3)


def test_a_callback_in_terms_runs_once_on_a_step_that_reads_the_gradients():
    calls = []

    def terms(w):
        jax.debug.callback(calls.append, w)
        return w @ w, w.sum()

    dual = jax.jit(alx.value_and_grad(terms))(W, alx.at_most(1.0, method=Listener()))[2]
    jax.effects_barrier()
    assert len(calls) == 1 and dual.shared_memory.taken


def test_a_reference_in_terms_is_written_once_on_a_step_that_reads_the_gradients():
    calls = jax.new_ref(jnp.zeros((), jnp.int32))

    def terms(w):
        calls[...] += 1
        return w @ w, w.sum()

    dual = jax.jit(alx.value_and_grad(terms))(W, alx.at_most(1.0, method=Listener()))[2]
    assert calls[...] == 1 and dual.shared_memory.taken


@pytest.mark.slow
def test_float16_trains_under_dynamic_loss_scaling():
    def terms(w):
        narrow = w.astype(jnp.float16)
        return jnp.sum((narrow - 2 * W.astype(jnp.float16)) ** 2), narrow @ narrow

    def step(carry, _):
        w, dual, scale, run = carry
        _, gradient, dual = alx.value_and_grad(terms)(w, dual, loss_scale=scale)
        kept = jnp.isfinite(gradient).all()
        run = jnp.where(kept, run + 1, 0)
        scale = jnp.where(kept, jnp.where(run % 2000 == 0, 2 * scale, scale), scale / 2)
        return (jnp.where(kept, w - 0.01 * gradient, w), dual, scale, run), kept

    (w, dual, _, _), kept = lax.scan(step, (jnp.zeros(2), alx.at_most(1.0), 2.0**16, 0), length=20_000)
    assert 0 < np.sum(~kept) < 15
    close(w, W, 2e-3)
    close(dual.multiplier, 1, 0.02)


def test_the_loss_scale_saves_a_gradient_that_would_underflow():
    step = alx.value_and_grad(lambda w: (1e-8 * w.astype(jnp.float16).astype(float), w))
    assert step(1.0, alx.init(5.0))[1] == 0
    close(step(1.0, alx.init(5.0), loss_scale=2.0**15)[1] * 1e8, 1, 1e-3)
