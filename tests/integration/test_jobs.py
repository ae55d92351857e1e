"""The job benchmark's marks can be met, and can be missed."""

import jax
import numpy as np
import pytest

from benchmarks.jobs import design, further, held_out, later, scoring, search, strict
from tests.helpers import close


def test_every_job_has_marks_and_tuned_baselines():
    groups = design.JOBS, design.CONVEX, further.JOBS, strict.JOBS, later.JOBS, held_out.JOBS
    assert sorted(scoring.tuned()) == sorted(name for group in groups for name in group)
    assert all(entry["set by"] in entry["baselines"] for entry in scoring.tuned().values())


@pytest.mark.slow
def test_the_tuned_rule_passes_on_a_fresh_seed_and_a_weak_one_fails():
    with jax.numpy_dtype_promotion("standard"):  # Optax's Adam needs it.
        job, entry = scoring.job_named("kl"), scoring.tuned()["kl"]
        run, settings = search.runner(job, entry["set by"]), entry["baselines"][entry["set by"]]["settings"]
        tuned, weak = (scoring.Scores(*run(factor * np.array([*settings.values()]), 0)) for factor in (1, 1e-3))
        _, _, peak, cumulative = scoring.score(job, job.init(None), {"kl": np.repeat([0.5, 3.0, 1.0, 1.0, 1.5], 40)})
    assert scoring.misses("kl", tuned) == []
    assert scoring.misses("kl", weak) == ["violation", "peak", "cumulative"]
    close((peak, cumulative), (2, 0.5))
