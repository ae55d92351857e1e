import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

from examples import adult, adult_data, adult_pmap, peak
from tests.helpers import close


@pytest.mark.slow
def test_adult_under_pmap_meets_the_bound():
    training, test = adult_data.load()
    assert (len(training.label), training.label.sum(), len(test.label), test.label.sum()) == (
        32561,
        7841,
        16281,
        3846,
    )
    params, report = adult_pmap.train(training)
    positive = np.asarray(adult.model.apply(params, training.features)) > 0
    assert report.feasible and abs(positive[training.male].mean() - positive[~training.male].mean()) <= 0.02
    assert adult.accuracy(params, test) >= 0.835


@pytest.mark.slow
def test_adult_meets_the_bound_on_new_data(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["adult", "--plot", str(tmp_path / "adult.png")])
    with jax.default_device(jax.devices()[0]):
        adult.main()
    lines = capsys.readouterr().out.splitlines()
    assert float(lines[0].split()[-1]) > 0.15 and abs(float(lines[4].split()[1])) <= 0.02
    assert lines[5].startswith("Feasible.") and float(lines[-2].split()[-1]) >= 0.835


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
