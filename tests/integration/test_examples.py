import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import alx
from examples import adult, adult_data, peak
from tests.helpers import close


@pytest.mark.slow
def test_adult_meets_the_bound():
    training, test = adult_data.load()
    assert (len(training.label), training.label.sum(), len(test.label), test.label.sum()) == (
        32561,
        7841,
        16281,
        3846,
    )
    params, duals, _ = adult.train(training, {"gap": alx.between(-0.02, 0.02)}, seed=0)
    for data, confidence in ((training, None), (test, 0.95)):
        params, report = alx.finish(params, adult.terms, duals, confidence, batches=[data])
        positive = np.asarray(adult.model.apply(params, data.features)) > 0
        assert report.feasible and abs(positive[data.male].mean() - positive[~data.male].mean()) <= 0.02
        assert adult.accuracy(params, test) >= 0.835


@pytest.mark.slow
def test_the_peak_is_a_true_maximum_and_matches_scipy(capsys):
    powers = np.vander(np.asarray(peak.x, float), 4)
    constraints = [
        optimize.LinearConstraint([0, 0, 1, 0], 0, 0),
        optimize.LinearConstraint(powers - [0, 0, 0, 1], ub=0),
    ]
    exact = optimize.minimize(
        lambda c: np.mean((powers @ c - np.asarray(peak.y)) ** 2),
        np.zeros(4),
        constraints=constraints,
        tol=1e-12,
    )
    peak.main()
    flat, true_peak = (list(map(float, line.split()[-3:])) for line in capsys.readouterr().out.splitlines()[2:4])
    assert flat[1] == 0 and flat[2] > 1  # A slope of 0 alone gives a minimum.
    close(jnp.array(true_peak), [exact.fun, 0, 0], 1e-4)
