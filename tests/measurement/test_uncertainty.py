import jax
import numpy as np
import pytest
from scipy import stats

import alx
from alx import rates
from tests.helpers import close

ROWS = 60


def counts(hits, rows):
    """Logits and a mask, for arrays of `hits` positive predictions among `rows`."""
    hits, rows = np.broadcast_arrays(hits, rows)
    return np.where(np.arange(ROWS) < hits[..., None], 1.0, -1.0), np.arange(ROWS) < rows[..., None]


def test_a_rate_gets_the_interval_of_clopper_and_pearson():
    hits, rows = np.array([(0, 1), (1, 1), (0, 6), (1, 6), (6, 6), (17, 60), (59, 60)]).T
    measured = jax.vmap(lambda logits, mask: rates.positive_rate(logits, mask=mask))(*counts(hits, rows))
    expected = [stats.binomtest(k, n).proportion_ci(0.98) for k, n in zip(hits, rows, strict=True)]
    close(np.transpose(alx.interval(measured, 0.01)), np.array(expected), 1e-5)


def test_a_rate_near_zero_keeps_its_relative_precision():
    low, high = alx.interval(rates.positive_rate(np.where(np.arange(200_000) < 2, 1.0, -1.0)), 0.025)
    np.testing.assert_allclose([low, high], stats.binomtest(2, 200_000).proportion_ci(), 1e-3)


@pytest.mark.parametrize(("ratio", "alpha"), [(None, 0.001), pytest.param(0.8, 0.05, marks=pytest.mark.slow)])
def test_each_end_of_a_gap_is_rarely_wrong_for_any_true_rates(ratio, alpha):
    """The exact chance, summed over every outcome."""

    def gap(first, second):
        logits, mask = (jax.numpy.concatenate(pair) for pair in zip(first, second, strict=True))
        gap = rates.demographic_parity(logits, np.arange(2 * ROWS) < ROWS, mask=mask, ratio=ratio)
        return gap if ratio is None else jax.tree.map(lambda x: x[1], gap)

    gaps, truth = jax.jit(jax.vmap(jax.vmap(gap, (None, 0)), (0, None))), np.linspace(0.002, 0.998, 50)
    for n, m in [(6, 20), (20, 20), (3, 5)]:
        hits = np.arange(21)
        low, high = alx.interval(gaps(counts(hits, n), counts(hits, m)), alpha)
        first, second = (stats.binom.pmf(hits, rows, truth[:, None]) for rows in (n, m))
        true_gap = ((ratio or 1) * truth[:, None] - truth)[..., None, None]
        for wrong in (low > true_gap, high < true_gap):
            assert alpha / 5 < np.einsum("ai,bj,abij->ab", first, second, wrong, optimize=True).max() <= alpha


def misses(measure, samples, truth):
    low, high = alx.interval(jax.jit(jax.vmap(measure))(*samples), 0.05)
    return max(np.mean(low > truth), np.mean(high < truth))


def test_a_few_heavy_rows_are_allowed_for():
    random, weights = np.random.default_rng(0), np.where(np.arange(300) < 3, 100.0, 1.0)
    chance = np.where(weights > 1, 0.5, 0.01)
    logits = chance - random.random((2000, 300))
    assert (
        misses(lambda x: rates.positive_rate(x, weights=weights), [logits], np.average(chance, weights=weights)) < 0.05
    )


@pytest.mark.parametrize(
    ("law", "size", "within"),
    [
        (stats.norm(1e3, 1), 3, None),
        (stats.expon(), 30, None),
        (stats.bernoulli(0.01), 30, None),
        (stats.beta(0.02, 1), 30, (0, 1)),
    ],
    ids=["few", "skewed", "rare", "bounded"],
)
def test_each_end_of_a_mean_is_rarely_wrong(law, size, within):
    values = law.rvs((4000, size), random_state=0)
    assert misses(lambda x: alx.mean(x, within=within), [values], law.mean()) < 0.06  # 0.05 and three errors.


def test_a_large_sample_gets_the_normal_interval():
    values = np.random.default_rng(0).normal(5, 2, 20_000)
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.9)
    close(alx.interval(alx.mean(values), 0.05), tuple(expected), 2e-4)
    close(alx.interval(alx.Measurement(values.mean(), standard_error=stats.sem(values)), 0.05), tuple(expected), 1e-5)


@pytest.mark.slow
def test_the_scale_of_the_weights_or_of_the_whole_measurement_adds_no_evidence():
    logits, groups = np.random.default_rng(0).normal(size=50), np.arange(50) % 2
    gap = rates.demographic_parity(logits, groups)
    expected = np.array(alx.interval(gap, 0.05))
    close(np.array(alx.interval(rates.demographic_parity(logits, groups, weights=np.full(50, 1e4)), 0.05)), expected)
    close(np.array(alx.interval(jax.tree.map(lambda x: 100 * x, gap), 0.05)), 100 * expected, 1e-5)


def test_an_absent_group_could_be_anything():
    low, high = alx.interval(rates.positive_rate([1.0, -1.0], [0, 0]), 0.05)
    assert (low[1], high[1]) == (-np.inf, np.inf) and 0 < low[0] < high[0] < 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.value, "does not say how uncertain.*alx.mean"),
        (lambda m: m.replace(value=2 * m.value), "does not say how uncertain"),
        (lambda m: jax.tree.map(lambda x: x + 1, m), "no longer has the value"),
        (lambda m: alx.Measurement(1.0, standard_error=1.0).replace(value=2.0), "does not say how uncertain"),
        (lambda m: alx.Measurement(1.0, standard_error=-1.0), "standard_error.*at least 0"),
        (lambda m: alx.mean([0.5, 2.0], within=(0, 1)), r"within \(0, 1\), but got 2"),
    ],
)
def test_a_value_without_its_uncertainty_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        alx.interval(change(rates.demographic_parity([1.0, -1.0, 1.0], [0, 1, 1])), 0.05)


def test_a_sample_too_skewed_for_its_size_makes_no_claim():
    """The squares of Student's t with 3 degrees of freedom have a mean of 3, and no variance."""
    squares = stats.t(3).rvs((2000, 500), random_state=0) ** 2
    low, high = alx.interval(jax.jit(jax.vmap(alx.mean))(squares), 0.05)
    assert np.mean(np.isinf(high)) > 0.95 and np.mean(high < 3) < 0.05 and np.isfinite(low).all()
    assert np.isfinite(alx.interval(alx.mean(np.minimum(squares[0], 100), within=(0, 100)), 0.05)).all()
    assert np.isfinite(alx.interval(alx.mean(stats.norm.rvs(size=500, random_state=0) ** 2), 0.05)).all()


@pytest.mark.parametrize(("offset", "unit", "weight"), [(1e6, 1, 1), (0, 1, 1e-20), (0, 1, 1e20), (0, 1e25, 1)])
def test_the_sizes_of_values_and_weights_cost_no_precision(offset, unit, weight):
    values = np.float32(offset + unit * np.random.default_rng(0).normal(size=20_000))
    expected = alx.interval(alx.mean((values.astype(float) - offset) / unit), 0.05)
    whole = alx.mean(values, weights=np.full(20_000, weight))
    for measured in (whole, alx.pool(alx.mean(half, weights=np.full(10_000, weight)) for half in np.split(values, 2))):
        close((np.array(alx.interval(measured, 0.05)) - offset) / unit, expected, 1e-5)  # The margin is 0.012.
