import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import alx
from tests.helpers import close, minimize, p1

with_and_without_loss = pytest.mark.parametrize("give_loss", [True, False])


@with_and_without_loss
@pytest.mark.parametrize("problem", [p1, lambda x, _: (-x, x)], ids=["P1", "linear, from a loss of 0"])
def test_it_converges_under_sgd(problem, give_loss):
    path, dual = minimize(problem, 0.0, alx.at_most(1.0), optax.sgd(0.01), 3000, give_loss=give_loss)
    close(path[-500:], np.ones(500), 1e-4)
    close(dual.multiplier, 1, 1e-3)


@with_and_without_loss
def test_units_do_not_matter(give_loss):
    def solve(loss_scale, scale):
        def problem(x, _):
            return loss_scale * 0.5 * (x - 2) ** 2, scale * x

        path, dual = minimize(problem, 0.0, alx.at_most(scale), optax.adam(0.01), 3000, give_loss=give_loss)
        return path[-300:], dual.multiplier * scale / loss_scale

    paths, multipliers = jax.vmap(solve)(*(grid.ravel() for grid in np.meshgrid([1e-2, 1, 1e2], [1e-3, 1, 1e3])))
    close(paths, np.ones((9, 300)), 1e-3)
    close(multipliers, np.ones(9), 0.01)


@pytest.mark.parametrize("seed", range(2))
def test_heavy_noise_neither_binds_a_slack_constraint_nor_hides_a_binding_one(seed):
    def problem(x, e):
        return 0.5 * jnp.sum((x - jnp.array([0.8, 1.3])) ** 2), x + e

    path, _ = minimize(problem, [0, 0], alx.at_most(1.0, shape=2), optax.sgd(0.01), 20_000, seed=seed)
    assert abs(path[5000:, 0].mean() - 0.8) < 0.02
    assert abs(path[5000:, 1].mean() - 1) < 0.03


@with_and_without_loss
def test_a_long_approach_does_not_wind_it_up(give_loss):
    path, _ = minimize(p1, 10.0, alx.at_most(1.0), optax.adam(1e-3), 20_000, give_loss=give_loss)
    assert path.min() > 0.8
    close(path[-1], 1, 0.01)


def test_given_no_loss_it_does_not_wait_on_a_fall_that_ends_short_of_the_bound():
    def problem(x, e):
        return 1e4 * p1(x, e)[0], x

    path, _ = minimize(problem, 10.0, alx.at_most(1.0), optax.sgd(3e-7), 5000, give_loss=False)
    close(path[-1], 1, 0.01)


@pytest.mark.parametrize("when", [5, 200, 2000])
def test_it_recovers_from_an_outlier(when):
    spikes = np.where(np.arange(when + 3000) == when, 1e6, 0)
    path, dual = minimize(lambda x, e: (p1(x, e)[0], x + e), 0.0, alx.at_most(1.0), optax.sgd(0.01), 0, inputs=spikes)
    close((path[-1], dual.multiplier), (1, 1), 1e-3)


@with_and_without_loss
@pytest.mark.parametrize("optimizer", [optax.sgd(0.01), optax.adam(0.01)], ids=["sgd", "adam"])
def test_an_infeasible_problem_stays_finite_and_is_reported(optimizer, give_loss):
    def problem(x, e):
        return p1(x, e)[0], x**2 + 1

    for steps in (1000, 20_000):
        path, dual = minimize(problem, 0.0, alx.at_most(0.0), optimizer, steps, give_loss=give_loss)
        chex.assert_tree_all_finite((path, dual))
        report = alx.report(dual)
        assert report.feasible is False and "infeasible" in str(report)


@pytest.mark.parametrize("window", [4, 16, 50])
def test_it_works_with_windows(window):
    path, dual = minimize(p1, 0.0, alx.at_most(1.0), optax.adam(0.01), 5000, update_examples=window)
    close((path[-1], dual.multiplier), (1, 1), 0.01)


@pytest.mark.parametrize("bound", [0.0, 1.0])
def test_a_start_on_the_boundary_with_a_warm_up(bound):
    def problem(x, _):
        return p1(x, _)[0], x - 1 + bound

    sgd = optax.sgd(optax.linear_schedule(0, 0.01, 200))
    path, dual = minimize(problem, 1 + 1e-7, alx.equal_to(bound), sgd, 3000)
    assert abs(path - 1).max() < 0.5
    close((path[-1], dual.multiplier), (1, 1), 1e-3)


def test_a_good_first_multiplier_is_kept():
    path, _ = minimize(p1, 1.0, alx.at_most(1.0, multiplier_init=1.0), optax.sgd(0.01), 500)
    close(path, np.ones(500), 1e-5)


def test_one_multiplier_per_example():
    target = np.linspace(0, 3, 200)

    def problem(x, rows):
        return 0.5 * jnp.sum((x[rows] - jnp.asarray(target)[rows]) ** 2), alx.Measurement(x[rows], index=rows)

    random = np.random.default_rng(0)
    batches = np.concatenate([random.permutation(200) for _ in range(300)]).reshape(-1, 20)
    path, dual = minimize(problem, np.zeros(200), alx.at_most(1.0, shape=200), optax.sgd(0.1), 0, inputs=batches)
    close(path[-1], np.minimum(target, 1), 0.01)
    close(dual.multiplier, np.maximum(target - 1, 0), 0.02)


@pytest.mark.parametrize("degrees", [3, 1000], ids=["heavy tails", "Gaussian"])
def test_noise_the_size_of_the_violation_is_not_taken_for_instability(degrees):
    levels = jnp.array([0.3, 0.5, 0.7, 1.0])

    def problem(x, e):
        return 50 * jnp.sum((x - 2) ** 2), x + levels * e

    noise = np.random.default_rng(0).standard_t(degrees, 4000)
    path, _ = minimize(
        problem, np.zeros(4), alx.at_most(1.0, shape=4), optax.sgd(1e-3), 0, give_loss=False, inputs=noise
    )
    close(path[2000:].mean(0), np.ones(4), 0.05)


def test_a_first_loss_of_rounding_size_is_not_taken_for_the_scale():
    def multiplier(first_loss):
        dual = alx.at_most(1.0)
        for loss in [first_loss] + [0.05] * 30:
            dual, _ = alx.observe(dual, 1.0, loss=loss)
        return dual.multiplier

    np.testing.assert_allclose(multiplier(1e-9), multiplier(0.0), 1e-3)
