"""`auto`'s two settings, a multiplier that the user gives, and runs with a known optimum under Adam."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize

import alx
from alx.methods import auto
from tests.helpers import close, feed_many, minimize, p1, slope


def in_a_ball(curvature, target, radius_squared):
    """The x that minimises (x − target)ᵀ·curvature·(x − target) with |x|² ≤ radius², and its multiplier."""

    def at(multiplier):
        return np.linalg.solve(curvature + multiplier * np.eye(len(target)), curvature @ target)

    multiplier = optimize.brentq(lambda multiplier: at(multiplier) @ at(multiplier) - radius_squared, 0, 1e4)
    return at(multiplier), multiplier


def square(m, _):
    return (m - 2) ** 2, m**2


@pytest.mark.parametrize("settings", [{"gain": 0}, {"gain": np.nan}, {"approach_steps": -1}, {"gain": [1, 2]}])
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        auto(**settings)


def test_one_program_sweeps_both_settings():
    assert jax.tree.structure(auto()) == jax.tree.structure(auto(0.3, 500))

    def path(gain, steps):
        dual = alx.at_most(1.0, method=auto(gain, steps))
        return minimize(p1, 3.0, dual, optax.sgd(0.05), 1200, path="gradients")[0]

    x = jax.vmap(path)(jnp.array([0.3, 3.0, 1.0, 1.0]), jnp.array([0, 0, 400, 800]))
    close(x[:, -1], np.ones(4), 1e-3)
    assert np.argmax(x[1] < 1.1) < np.argmax(x[0] < 1.1)
    # The loss alone takes x to 2. From there it is held to a bound that reaches 1 when the approach ends.
    assert x[2, 200] > 1.5 > 1.05 > x[2, 400] and x[3, 400] > 1.5 > 1.05 > x[3, 800]


def test_the_weight_answers_the_present_value_but_is_bounded_and_capped():
    dual, _ = feed_many(alx.equal_to(0.0, multiplier_init=1.0), 0.1 * np.resize([1.0, -1.0], 20))
    low, middle, high, far, further = (slope(dual, v) for v in (-0.05, 0.0, 0.05, 1e6, 1e12))
    assert low < middle == dual.multiplier < high < far
    close((high - middle, further), (middle - low, far), 1e-5)
    assert slope(dual.replace(method=auto(max_multiplier=middle)), 0.05) == middle


@pytest.mark.slow
@pytest.mark.parametrize("path", ["gradients", "values"])
def test_a_given_multiplier_acts_at_once_from_the_minimum_of_the_loss(path):
    """There the loss gives λ no scale, and the ceiling is near 0."""
    x, dual = minimize(p1, 2.0, alx.at_most(1.0, multiplier_init=1.0), optax.sgd(0.1), 1000, path=path)
    assert x[10] < 1.4  # With λ fixed at 1 it is 1.31.
    close((x[-1], dual.multiplier), (1, 1), 1e-3)


@pytest.mark.slow
def test_a_loose_bound_is_used_in_full_and_priced_at_a_constant_rate():
    x = jax.random.normal(jax.random.key(0), (256, 3))
    target, bounds = np.array([1.0, 2.0, -1.0]), np.array([5.0, 3.0])

    def problem(w, _):
        return jnp.mean((x @ (w - target)) ** 2), w @ w

    def solve(bound):
        w, dual = minimize(problem, np.ones(3), alx.at_most(bound), optax.adam(0.02), 1500, path="gradients")
        return w[-1], dual.history.price

    expected = [in_a_ball(np.asarray(x.T @ x / 256, float), target, bound) for bound in bounds]
    close(jax.vmap(solve)(bounds), tuple(map(np.array, zip(*expected, strict=True))), 0.003)


@pytest.mark.slow
def test_random_quadratics_in_a_ball_end_at_their_optimum_at_a_constant_rate():
    random = np.random.default_rng(0)
    factors, targets = random.normal(size=(100, 20, 10)), random.normal(size=(100, 10))
    curvatures = factors.mT @ factors / 20
    targets *= random.uniform(1.1, 2, (100, 1)) / np.linalg.norm(targets, axis=1, keepdims=True)

    def loss(x, curvature, target):
        return (x - target) @ curvature @ (x - target)

    def solve(*data):
        problem = lambda x, _: (loss(x, *data), x @ x)  # noqa: E731
        x = minimize(problem, np.zeros(10), alx.at_most(1.0), optax.adam(0.01), 2000, path="gradients")[0][-1]
        return problem(x, None)

    losses, values = jax.vmap(solve)(curvatures, targets)
    best = [loss(in_a_ball(*data, 1)[0], *data) for data in zip(curvatures, targets, strict=True)]
    assert (losses < 1.05 * np.array(best)).all() and values.max() < 1.01


@pytest.mark.slow
def test_a_far_bound_is_met_though_its_price_grows_a_thousandfold_on_the_way():
    weights = np.geomspace(0.3, 3, 8)

    def problem(bits, noise):
        return (1 + 0.3 * noise) * jnp.mean(weights * 4.0**-bits), bits.mean()

    adam = optax.adam(optax.cosine_decay_schedule(0.02, 2000))
    bits, _ = minimize(problem, np.full(8, 8.0), alx.at_most(2.0), adam, 2000, path="gradients")
    close(bits[-1], 2 + np.log(weights) / np.log(4) - np.log(weights).mean() / np.log(4), 0.01)


@pytest.mark.slow
def test_a_value_that_is_a_running_mean_settles():
    """Safe reinforcement learning often gives the mean cost of the last episodes."""
    step_of = alx.value_and_grad(lambda m, mean: (square(m, None)[0], alx.Measurement(mean, surrogate=m**2)))
    adam = optax.adam(0.01)

    def solve(length):
        def step(carry, _):
            m, opt_state, dual, costs = carry
            costs = jnp.roll(costs, 1).at[0].set(m**2)
            _, gradient, dual = step_of(m, dual, costs.mean(where=jnp.arange(100) < length))
            update, opt_state = adam.update(gradient, opt_state)
            return (m + update, opt_state, dual, costs), m

        return jax.lax.scan(step, (0.0, adam.init(0.0), alx.at_most(1.0), jnp.zeros(100)), length=8000)[1]

    assert abs(jax.vmap(solve)(jnp.array([50, 100]))[:, -1500:] - 1).max() < 0.025


@pytest.mark.slow
@pytest.mark.parametrize("path", ["gradients", "values"])
def test_a_spike_in_the_first_loss_leaves_no_trace(path):
    def problem(m, factor):
        return factor * (m - 2) ** 2, m**2

    tx, factors = optax.chain(optax.clip_by_global_norm(5.0), optax.adam(0.01)), np.r_[1e4, np.ones(2000)]
    m, _ = minimize(problem, 0.0, alx.at_most(1.0), tx, 0, path=path, inputs=factors)
    close(m[-1], 1, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["gradients", "values"])
def test_thirty_updates_are_enough(path):
    m, _ = minimize(square, 0.0, alx.at_most(1.0), optax.adam(0.01), 3000, path=path, update_examples=100)
    close(m[-1] ** 2, 1, 0.025)
