import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from sklearn import datasets

import alx
from benchmarks import hazards
from benchmarks.jobs import parts
from examples import adult_data
from tests.helpers import close, minimize, p1

on_both_paths = pytest.mark.parametrize("path", ["gradients", "values"])
on_every_path = pytest.mark.parametrize("path", ["gradients", "values", "no loss"])


def known_miss(request, applies=True):
    """The assertions that follow say what is right, and `auto` does not meet them. docs/auto.md describes the case."""
    request.applymarker(pytest.mark.xfail(applies, reason="a known miss", raises=AssertionError, strict=False))


@functools.cache
def compiled(path):
    return jax.jit(functools.partial(hazards.run, hazards.PATHS[path]))


@on_every_path
@pytest.mark.parametrize("name", hazards.HAZARDS)
def test_hazards(name, path, request):
    known_miss(request, (name, path) == ("a tight bound that is tightened late", "values"))
    hazard = hazards.HAZARDS[name]
    assert hazard.is_right(*jax.device_get(compiled(path)(hazards.arrays(hazard.setting))))


@pytest.mark.slow
@pytest.mark.parametrize(("path", "noise"), [("values", 0.2), ("no loss", 0.0)])
def test_a_bound_can_be_tightened_long_after_all_has_come_to_rest(path, noise):
    """By then neither the loss nor v gives λ a scale, but the λ that has held the bound does."""

    def problem(w, shift):
        return 0.5 * (w - 2) ** 2, w**2 + shift

    shifts = noise * np.random.default_rng(0).normal(size=30_000) + 0.3 * (np.arange(30_000) >= 25_000)
    w, _ = minimize(problem, 0.0, alx.at_most(1.0), optax.sgd(0.003), 0, path=path, inputs=shifts)
    assert w[25_000:].max() ** 2 < 1.02
    close(w[-1] ** 2, 0.7, 0.01)


@on_both_paths
def test_units_and_an_offset_change_no_step(path):
    setting = hazards.Setting(0.2 * hazards.GAUSSIAN, adam=False, start=3.0)
    # Powers of two leave rounding as it was.
    others = setting._replace(scale=2.0**-40, loss_scale=2.0**30), setting._replace(offset=64.0)
    first, scaled, shifted = (compiled(path)(hazards.arrays(s))[0] for s in (setting, *others))
    close(scaled[:300], first[:300], 1e-3)
    close(shifted[:100], first[:100], 1e-3)  # An offset does change the loss's rounding, and the paths then part.


@on_every_path
def test_a_linear_loss_converges_under_sgd(path):
    x, dual = minimize(lambda x, _: (-x, x), 0.0, alx.at_most(1.0), optax.sgd(0.01), 3000, path=path)
    close(x[-500:], np.ones(500), 1e-4)
    close(dual.multiplier, 1, 1e-3)


@pytest.mark.slow
@on_both_paths
def test_heavy_noise_neither_binds_a_slack_constraint_nor_hides_a_binding_one(path):
    def problem(x, e):
        return 0.5 * jnp.sum((x - jnp.array([0.8, 1.3])) ** 2), x + e

    x, _ = minimize(problem, [0, 0], alx.at_most(1.0, shape=2), optax.sgd(0.01), 20_000, path=path)
    assert abs(x[5000:, 0].mean() - 0.8) < 0.02
    assert abs(x[5000:, 1].mean() - 1) < 0.03


def test_a_constraint_whose_gradient_is_mostly_noise_is_still_held():
    def problem(x, e):  # The noise is 30 times the slope, so the gradients' ratio is a thirtieth of λ.
        return p1(x, e)[0], alx.Measurement(x + 0.1 * e[0], surrogate=x * (1 + 30 * e[1]))

    noise = np.random.default_rng(0).normal(size=(20_000, 2))
    x, _ = minimize(problem, 0.0, alx.at_most(1.0), optax.sgd(1e-3), 0, path="gradients", inputs=noise)
    assert abs(x[5000:].mean() - 1) < 0.35  # Twice the error that the noise leaves.


@on_every_path
@pytest.mark.slow
def test_a_long_approach_does_not_wind_it_up(path):
    x, _ = minimize(p1, 10.0, alx.at_most(1.0), optax.adam(1e-3), 20_000, path=path)
    assert x.min() > 0.8
    close(x[-1], 1, 0.01)


def test_given_no_loss_it_finds_a_large_multiplier():
    def problem(x, e):
        return 1e4 * p1(x, e)[0], x

    x, _ = minimize(problem, 10.0, alx.at_most(1.0), optax.sgd(3e-7), 5000, path="no loss")
    close(x[-1], 1, 0.01)


@pytest.mark.slow
@on_every_path
@pytest.mark.parametrize("optimizer", [optax.sgd(0.01), optax.adam(0.01)], ids=["sgd", "adam"])
def test_noisy_infeasible_problems_stay_finite_and_near_the_least_violation(optimizer, path):
    def solve(noise):
        def problem(x, e):
            return p1(x, e)[0], x**2 + 1 + e

        return minimize(problem, 0.0, alx.at_most(0.0), optimizer, 0, path=path, inputs=noise)

    noise = np.random.default_rng(0).normal(size=(48, 6000)) * np.resize([0, 0.1, 0.5, 1.0], 48)[:, None]
    x, duals = jax.vmap(solve)(noise)
    chex.assert_tree_all_finite((x, duals))
    assert np.median(abs(x[:, 2000:]), 1).max() < 0.5  # The loss alone would take it to 2.


@pytest.mark.slow
@on_both_paths
@pytest.mark.parametrize("window", [4, 50])
def test_it_works_with_windows(window, path):
    x, dual = minimize(p1, 0.0, alx.at_most(1.0), optax.adam(0.01), 20_000, path=path, update_examples=window)
    close((x[-1], dual.multiplier), (1, 1), 0.01)
    assert abs(x[10_000:] - 1).max() < 0.02  # No burst, once it has converged.


@on_both_paths
def test_micro_batches_with_a_window_of_one_batch_give_the_full_batch_run(path, request):
    known_miss(request)

    def train(batches, optimizer):
        def problem(x, batch):
            return p1(x, None)[0] * batch.mean(), (x * batch).mean()

        options = {"num_examples": batches.shape[1], "update_examples": 12}
        x, dual = minimize(problem, 0.0, alx.at_most(1.0), optimizer, 0, path=path, inputs=batches, **options)
        return x[-1], dual.multiplier

    data = np.random.default_rng(0).uniform(size=(50, 12)) + 0.5
    accumulated = train(data.reshape(-1, 3), optax.MultiSteps(optax.sgd(0.1), 4))
    close(accumulated, train(data, optax.sgd(0.1)), 1e-4)


@on_both_paths
def test_a_good_first_multiplier_is_kept(path):
    x, _ = minimize(p1, 1.0, alx.at_most(1.0, multiplier_init=1.0), optax.sgd(0.01), 500, path=path)
    close(x, np.ones(500), 1e-5)


@on_every_path
@pytest.mark.slow
def test_an_equality_that_starts_on_its_bound_stays_near_it(path):
    sgd = optax.sgd(optax.linear_schedule(0, 0.01, 200))
    x, dual = minimize(p1, 1 + 1e-7, alx.equal_to(1.0), sgd, 3000, path=path)
    assert abs(x - 1).max() < 0.5
    close((x[-1], dual.multiplier), (1, 1), 1e-3)


@pytest.mark.slow
@on_every_path
def test_an_equality_whose_multiplier_must_change_sign_keeps_its_unit(path):
    def solve(start, noise):
        def problem(x, e):
            return p1(x, e)[0], x + e

        adam = optax.adam(optax.cosine_decay_schedule(0.01, 3000))
        return minimize(problem, start, alx.equal_to(1.0), adam, 0, path=path, inputs=noise)[0][-1]

    noise = 0.1 * np.random.default_rng(0).normal(size=(24, 3000))
    close(jax.vmap(solve)(jnp.linspace(0, 0.9, 24), noise), np.ones(24), 0.02)


@pytest.mark.slow
def test_named_constraints_that_compete_with_each_other_reach_their_bounds():
    """The loss is weak, so each multiplier has mostly the other's push to overcome. The answer is in closed form."""
    centres = jnp.array([[1.0, 0.0], [-1.0, 0.0]])

    def problem(x, e):
        return jnp.sum((x - jnp.array([0.0, 1.0])) ** 2) / 2, list(jnp.sum((x[None] - centres) ** 2, 1) + 0.01 * e)

    adam = optax.adam(optax.cosine_decay_schedule(0.02, 4000))
    x, _ = minimize(problem, [3, 3], [alx.at_most(1.04)] * 2, adam, 4000, path="gradients")
    close(x[-1], [0, 0.2], 0.01)


@pytest.mark.parametrize("path", ["gradients", pytest.param("values", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [alx.at_most, pytest.param(alx.equal_to, marks=pytest.mark.slow)])
def test_the_elements_of_an_array_may_be_in_different_units(kind, path):
    def solve(units, noise):
        def problem(x, e):
            return 0.5 * jnp.sum((x - 2) ** 2), (x + noise * e) * units

        adam = optax.adam(optax.cosine_decay_schedule(0.01, 3000))
        inputs = np.random.default_rng(0).normal(size=(3000, 2))
        x, dual = minimize(problem, [0, 0], kind(units), adam, 0, path=path, inputs=inputs)
        return x[-1], dual.multiplier * units

    x, prices = jax.vmap(solve)(jnp.array([[1, 1e4], [1e-6, 1], [0.02, 100]]), jnp.array([0, 0, 0.1]))
    close((x[:2], prices[:2]), (np.ones((2, 2)),) * 2, 1e-3)
    close(x[2], np.ones(2), 0.02)


@pytest.mark.slow
@on_both_paths
def test_the_units_may_differ_where_the_bounds_are_zero(path):
    def problem(w, _):
        return jnp.sum((w - 2) ** 2), jnp.array([1.0, 1e4]) * (w - 1)

    w, dual = minimize(problem, [0, 0], alx.at_most(0.0, shape=2), optax.adam(0.01), 3000, path=path)
    close((w[-1], dual.multiplier * np.array([1.0, 1e4])), (np.ones(2), np.full(2, 2.0)), 0.01)


@pytest.mark.slow
@on_both_paths
def test_one_row_that_is_outside_is_not_lost_among_many_that_noise_breaks(path):
    target, stiffness = jnp.full(64, 0.9).at[0].set(1.3), jnp.ones(64).at[0].set(30)

    def problem(x, e):
        return 0.5 * stiffness @ (x - target) ** 2, x + e

    noise = 0.5 * np.random.default_rng(0).normal(size=(3000, 64))
    x, _ = minimize(problem, np.zeros(64), alx.at_most(1.0, shape=64), optax.adam(0.01), 0, path=path, inputs=noise)
    assert x[2500:, 0].mean() < 1.1  # The loss alone makes it 1.3.


@pytest.mark.slow
def test_equalized_odds_over_four_groups_on_adult():
    """The smallest group has about three positive rows in a batch. Tuned ascent ends between 0.050 and 0.059.

    The default ends there only in some seeds, as docs/auto.md says. The setting that the report names does in all.
    """
    data, _ = adult_data.load()
    groups = data.group % 2 + 2 * (data.group // 2 == adult_data.RACES.index("White"))
    columns = jax.tree.map(jnp.asarray, (data.features, data.label, groups))
    start, unravel = ravel_pytree(parts.layers(jax.random.key(0), (data.features.shape[1], 32, 1)))

    def problem(w, rows):
        x, label, group = (column[rows] for column in columns)
        logits = parts.mlp(unravel(w), x, jax.nn.relu)[:, 0]
        loss = optax.sigmoid_binary_cross_entropy(logits, label).mean()
        return loss, alx.rates.equalized_odds(logits, label, group, num_groups=4)

    everyone = np.arange(len(groups))
    shape, adam = problem(start, everyone)[1].value.shape, optax.adam(optax.cosine_decay_schedule(3e-3, 3000))

    @jax.jit
    def train(gain, batches):
        duals = alx.between(-0.05, 0.05, shape=shape, method=alx.methods.auto(gain))
        loss, gaps = problem(
            minimize(problem, start, duals, adam, 0, path="gradients", inputs=batches)[0][-1], everyone
        )
        return loss, abs(gaps.value).max()

    seeds = [np.random.default_rng(seed).choice(everyone, (3000, 512)) for seed in range(3)]
    losses, gaps = np.array([[train(gain, batches) for batches in seeds] for gain in (1.0, 3.0)]).transpose(2, 0, 1)
    assert gaps[0].mean() < 0.075  # The seeds differ by 0.01, which is the noise of the smallest group's rate.
    assert gaps[1].max() < 0.059
    assert losses.max() < 0.35  # A constant classifier has 0.55.


def epochs(rows, count, batch):
    random = np.random.default_rng(0)
    return np.concatenate([random.permutation(rows) for _ in range(count)]).reshape(-1, batch)


@pytest.mark.slow
@on_both_paths
def test_one_multiplier_per_example(path):
    target = np.linspace(0, 3, 200)

    def problem(x, rows):
        return 0.5 * jnp.sum((x[rows] - jnp.asarray(target)[rows]) ** 2), alx.Measurement(x[rows], index=rows)

    duals, batches = alx.at_most(1.0, shape=200), epochs(200, 300, 20)
    x, dual = minimize(problem, np.zeros(200), duals, optax.sgd(0.1), 0, path=path, inputs=batches)
    close(x[-1], np.minimum(target, 1), 0.01)
    close(dual.multiplier, np.maximum(target - 1, 0), 0.02)


@pytest.mark.slow
@on_both_paths
def test_the_greatest_multipliers_mark_the_wrong_labels(path):
    images, labels = (array[:1000] for array in datasets.load_digits(return_X_y=True))
    labels[:50] = (labels[:50] + np.random.default_rng(0).integers(1, 10, 50)) % 10
    images, labels = jnp.asarray(images / 16), jax.nn.one_hot(labels, 10)

    def problem(w, rows):
        hidden, out = w[: 64 * 32].reshape(64, 32), w[64 * 32 :].reshape(32, 10)
        losses = optax.softmax_cross_entropy(jax.nn.relu(images[rows] @ hidden) @ out, labels[rows])
        return losses.mean(), alx.Measurement(losses, index=rows)

    start, duals = np.random.default_rng(1).normal(size=74 * 32) / 8, alx.at_most(0.5, shape=1000)
    _, dual = minimize(problem, start, duals, optax.adam(3e-3), 0, path=path, inputs=epochs(1000, 100, 50))
    assert np.sum(np.argsort(-dual.multiplier)[:50] < 50) >= 36  # As with plain ascent.


@pytest.mark.parametrize("degrees", [3, 1000], ids=["heavy tails", "Gaussian"])
def test_noise_the_size_of_the_violation_is_not_taken_for_divergence(degrees):
    levels = jnp.array([0.3, 0.5, 0.7, 1.0])

    def problem(x, e):
        return 50 * jnp.sum((x - 2) ** 2), x + levels * e

    noise = np.random.default_rng(0).standard_t(degrees, 4000)
    x, _ = minimize(problem, np.zeros(4), alx.at_most(1.0, shape=4), optax.sgd(1e-3), 0, path="no loss", inputs=noise)
    close(x[2000:].mean(0), np.ones(4), 0.05)
