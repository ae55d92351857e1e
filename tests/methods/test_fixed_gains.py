"""What is particular to `rectified`, `phr`, `lagrangian` and `pid`."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import alx
from alx.methods import lagrangian, phr, pid
from tests.helpers import close, feed, feed_many, minimize, p1, slope


def test_the_kink_makes_rectified_settle_above_the_kkt_multiplier():
    path, dual = minimize(p1, 0.0, alx.init(1.0), optax.sgd(0.01), 20_000, force=True)
    close(path[-100:], np.ones(100), 0.011)
    close(dual.multiplier, 2, 0.03)


@pytest.mark.parametrize("method", [phr(), lagrangian(), pid()])
def test_defaults_solve_p1(method):
    path, dual = minimize(p1, 0.0, alx.at_most(1.0, method=method), optax.sgd(0.01), 5000)
    close((path[-1], dual.multiplier), (1, 1), 1e-4)


def test_phr_does_not_circle_under_adam():
    path, _ = minimize(p1, 0.0, alx.at_most(1.0, method=phr()), optax.adam(0.01), 4000)
    assert np.std(path[-1000:]) < 1e-3 and abs(path[-1] - 1) < 1e-3


@pytest.mark.parametrize("method", [phr(), pid(), lagrangian(optax.optimistic_gradient_descent(0.01, beta=100))])
def test_a_proportional_term_solves_a_linear_problem(method):
    path, _ = minimize(lambda x, _: (-x, x), 0.0, alx.at_most(1.0, method=method), optax.sgd(0.01), 6000)
    close(path[-500:], np.ones(500), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", [lagrangian(), pid(), alx.methods.auto()])
def test_this_batchs_noise_does_not_bias_the_gradient(method):
    def problem(x, e):
        return 0.5 * jnp.sum((x - 2) ** 2), x[0] + 0.5 * e * x[1]

    path, _ = minimize(problem, [0, 0], alx.at_most(1.0, method=method), optax.sgd(0.01), 40_000)
    assert abs(path[10_000:, 1].mean() - 2) < 0.03


@pytest.mark.parametrize(
    ("multiplier", "violation", "value", "gradient"),
    [(1e4, 1e-4, 1, 1e4), (1, -0.4, -0.36, 0.8), (1, -4.0, -1, 0)],
)
def test_phr_penalty(multiplier, violation, value, gradient):
    dual = alx.at_most(0.0, method=phr(), multiplier_init=multiplier)
    close((alx.penalty(dual, violation)[0], slope(dual, violation)), (value, gradient))


def test_phr_with_a_schedule_that_reaches_zero():
    dual = feed(alx.at_most(0.0, method=phr(optax.linear_schedule(0.5, 0, 1)), multiplier_init=1), [0.0])
    close((dual.penalty_coefficient, alx.penalty(dual, 1.0)[0], slope(dual, 1.0)), (0, 1, 1))


def test_phr_schedules_count_updates():
    dual = alx.at_most(0.0, method=phr(optax.exponential_decay(0.5, 1, 2)))
    close(feed_many(dual, jnp.ones(20), update_examples=10)[0].penalty_coefficient, 2)


def test_phr_grows_only_while_the_violation_fails_to_shrink():
    dual, seen = alx.at_most(0.0, method=phr(1.0, None, growth=2, max_penalty_coefficient=6)), []
    for violation in [1.0, 0.9, 0.1, 0.1, -1.0, 1e-5, 1.0, 1.0]:
        dual = feed(dual, [violation])
        seen.append(dual.penalty_coefficient)
    close(np.array(seen), [1, 2, 2, 4, 4, 4, 6, 6])


def test_pi_steps_by_hand_dense_and_indexed():
    dual = alx.at_most(0.0, shape=1, method=pid(1.0, 0.1))
    for errors in (jnp.ones((3, 1)), alx.Measurement(jnp.ones((3, 1)), index=jnp.zeros((3, 1), int))):
        close(feed_many(dual, errors)[1][0].ravel(), [1.1, 1.2, 1.3])


def test_pid_derivative_resists_only_a_rise_and_smoothing_lags():
    close(feed_many(alx.at_most(0.0, method=pid(0, 0, 1)), jnp.array([1.0, 3.0, 2.0]))[1][0], [0, 2, 0])
    close(feed_many(alx.at_most(0.0, method=pid(1, 0, smoothing=0.5)), jnp.ones(3))[1][0], [0.5, 0.75, 0.875])


@pytest.mark.parametrize("method", [phr(), alx.methods.auto()])
def test_a_bound_is_left_behind_and_an_equality_is_signed(method):
    def problem(x, _):
        return (x[0] - 3) ** 2 + (x[1] - 2) ** 2, (x[0], x[1])

    duals = alx.at_least(1.0, method=method), alx.equal_to(3.0, method=method)
    path, duals = minimize(problem, [0, 0], duals, optax.sgd(0.01), 5000)
    close((path[-1], duals[0].multiplier, duals[1].multiplier), (np.array([3, 3]), 0, -2), 1e-4)


def test_weight_decay_lets_a_constraint_give_way():
    method = lagrangian(optax.chain(optax.add_decayed_weights(0.25), optax.sgd(0.01)))
    path, dual = minimize(p1, 0.0, alx.at_most(1.0, method=method), optax.sgd(0.01), 5000)
    close((path[-1], dual.multiplier), (1.2, 0.8), 1e-4)
