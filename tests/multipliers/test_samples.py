import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import alx
from tests.helpers import MODES, close, on_replicas
from tests.multipliers import sampled

ASCENT = alx.methods.lagrangian(optax.sgd(0.5))


def linear(params, x):
    return params * x


@pytest.mark.slow
def test_a_monotone_regression_is_within_a_hundredth_of_slsqp_in_any_units():
    @jax.jit
    def fit(of_loss, of_slope):
        def terms(w, x):
            return of_loss * sampled.loss(w), alx.Measurement(of_slope * sampled.slopes(w, x), features=x)

        return sampled.train(terms, alx.at_least(0.0, method=sampled.network()), 5000)[0]

    least = sampled.least_monotone_loss()
    for units in [(1.0, 1.0), (1e4, 1e-3), (1e-4, 1e3)]:
        w = np.asarray(fit(*units))
        slopes = sampled.bumps(sampled.GRID, np)[1] @ w
        assert abs(sampled.loss(w) / least - 1) < 0.01
        assert slopes.min() > -0.01 * slopes.max()


@pytest.mark.slow
def test_an_equality_at_every_point_finds_its_multiplier():
    """Pull f toward sin 3x, with f(x) = 0 on all of [-1, 1]. Then f = 0, and λ(x) = sin 3x."""

    def terms(w, x):
        f = sampled.bumps(x)[0] @ w
        return 0.5 * jnp.mean((f - jnp.sin(3 * x)) ** 2), alx.Measurement(f, features=x)

    w, dual = jax.jit(lambda: sampled.train(terms, alx.equal_to(0.0, method=sampled.network()), 3000, rate=0.01))()
    x = sampled.GRID
    assert abs(sampled.bumps(x, np)[0] @ np.asarray(w)).max() < 0.01
    assert np.corrcoef(sampled.mlp(dual.shared_memory.params, x), np.sin(3 * x))[0, 1] > 0.9
    assert 0.5 < dual.multiplier < 1.5  # sin 3x has an RMS of 0.72.


def pushes(dual, values, **fields):
    return jax.jit(jax.grad(lambda v: alx.penalty(dual, alx.Measurement(v, **fields))[0]))(np.array(values, float))


def test_without_a_network_the_worst_sample_that_is_present_is_held():
    options = {"method": ASCENT, "multiplier_init": 2.0}
    close(pushes(alx.at_least(0.0, **options), [1, -3, np.nan], features=(), weight=[1, 1, 0]), [0, -2, 0])
    close(pushes(alx.equal_to(0.0, **options), [1, -3, 2], features=()), [0, -2, 0])


def test_at_the_bound_the_push_is_the_networks_own():
    x, method = np.array([-1.0, 0, 2]), alx.methods.network(linear, 1.0, size=ASCENT)
    shape = (np.exp(x) / np.exp(x).sum() + 0.1 / 3) / 1.1
    close(pushes(alx.at_most(1.0, method=method, multiplier_init=2.0), [1, 1, 1], features=x), 2 * shape)
    shape = x / np.sqrt(np.mean(x**2)) / 3
    close(pushes(alx.equal_to(1.0, method=method, multiplier_init=2.0), [1, 1, 1], features=x), 2 * shape)


def test_a_sample_that_is_not_finite_spoils_the_penalty_and_teaches_nothing():
    @jax.jit
    def step(dual, values):
        penalty, violation = alx.penalty(dual, alx.Measurement(values, features=np.arange(3.0)))
        return penalty, alx.observe(dual, violation)[0]

    first = alx.at_most(0.0, method=alx.methods.network(linear, 1.0, size=ASCENT))
    penalty, dual = step(first, np.array([1, -np.inf, 2]))
    assert not np.isfinite(penalty) and dual.skipped == 1
    chex.assert_trees_all_equal(dual.shared_memory, first.shared_memory)


@functools.partial(jax.jit, static_argnums=0)
def watched(kind, batches):
    def step(dual, values):
        return alx.observe(dual, alx.penalty(dual, alx.Measurement(values, features=()))[1])[0], None

    dual = alx.between(-1, 1, method=ASCENT) if kind == "between" else alx.equal_to(0.0, method=ASCENT)
    return jax.lax.scan(step, dual, batches)[0]


def test_the_verdict_remembers_a_rare_breach_and_then_lets_it_go():
    inside = np.random.default_rng(0).uniform(-0.5, 0.5, (1000, 8))
    assert alx.report(watched("between", inside)).feasible
    for steps_ago, feasible in [(1, False), (2, False), (10, False), (60, False), (600, True)]:
        batches = inside.copy()
        batches[-steps_ago, 3] = -1.1
        assert bool(alx.report(watched("between", batches))) is feasible, steps_ago


@pytest.mark.parametrize(("kind", "size"), [("between", 1.1), ("equal_to", 0.1)])
def test_breaches_of_opposite_sides_do_not_cancel(kind, size):
    batches = np.zeros((1000, 8))
    batches[::2, 0], batches[1::2, 0] = size, -size
    verdict = alx.report(watched(kind, batches)).constraints["constraint"]
    assert verdict.status == "violated"
    close(abs(verdict.value), size, 1e-3)


def test_mistakes_are_refused_with_a_remedy():
    x, dual = np.ones(3), alx.at_most(0.0, method=alx.methods.network(linear, 1.0, size=ASCENT))
    for error, message, value in [
        (TypeError, "no features for its network", 1.0),
        (ValueError, "an axis of samples", alx.Measurement(1.0, features=x)),
        (ValueError, "a row for each of the 3 samples", alx.Measurement(x, features=x[:2])),
        (ValueError, r"must return \(3,\)", alx.Measurement(x, features=np.ones((3, 2)))),
    ]:
        with pytest.raises(error, match=message):
            alx.penalty(dual, value)
    with pytest.raises(TypeError, match="worst sample's value"):
        alx.report(dual, alx.Measurement(x, features=x))


# The batteries share one job: `constrained` on a padded batch, with windows of three steps.
BATCHES = np.random.default_rng(1).uniform(-1, 1, (16, 14)).astype(np.float32)  # By sample, then step.
DUALS = {
    "band": alx.between(0.0, 0.2, method=sampled.network((2,), size=alx.methods.auto(update_examples=48))),
    "level": alx.equal_to(0.3, shape=2, method=sampled.network((2,), size=ASCENT)),
    "worst": alx.at_least(0.5, method=ASCENT),
}


def optimizer(axis_name=None):
    def values(w, x):
        f = w[0] + w[1] * x + w[2] * x**2
        band = alx.Measurement(f, weight=x > -0.8, features=jnp.where(x > -0.8, x, jnp.nan))
        level = alx.Measurement(jnp.stack([f, f * x], 1), features=x)
        return {"band": band, "level": level, "worst": alx.Measurement(f, features=())}

    return alx.constrained(optax.sgd(0.05), values, DUALS, axis_name=axis_name)


def start():
    w = jnp.array([0.5, 1.0, -0.5])
    return w, optimizer().init(w)


def run(state, batches, axis_name=None):
    def step(state, x):
        w, opt_state = state
        update, opt_state = optimizer(axis_name).update(w - 2, opt_state, w, constraint_args=(x,), num_examples=len(x))
        return (w + update, opt_state), None

    return jax.lax.scan(step, state, batches.T)[0]


@jax.jit
def outcome(state):
    duals = state[1].duals
    learned = [duals[name].shared_memory.params for name in ("band", "level")]
    return state[0], learned, [(dual.multiplier, dual.history.latest) for dual in duals.values()]


run_half = jax.jit(run)


@functools.cache
def halves():
    stopped = run_half(start(), BATCHES[:, :7])
    return stopped, run_half(stopped, BATCHES[:, 7:])


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_four_replicas_reproduce_one_device(mode):
    expected = outcome(halves()[1])
    assert all(np.any(a != b) for a, b in zip(*map(jax.tree.leaves, (expected, outcome(start()))), strict=True))
    close(outcome(on_replicas(mode, functools.partial(run, axis_name="batch"), start(), BATCHES)), expected, 1e-4)


@pytest.mark.slow
def test_flax_and_orbax_resume_mid_window_bit_for_bit(tmp_path):
    stopped, unbroken = halves()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", stopped)
        checkpointer.wait_until_finished()
        by_orbax = checkpointer.restore(tmp_path / "state", start())
    for restored in (by_orbax, serialization.from_bytes(start(), serialization.to_bytes(stopped))):
        chex.assert_trees_all_equal(run_half(jax.device_get(restored), BATCHES[:, 7:]), unbroken)
