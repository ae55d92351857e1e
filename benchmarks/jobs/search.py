"""Tuning a baseline for one job."""

import functools
import itertools

import jax
import numpy as np

from benchmarks.jobs import scoring, training
from benchmarks.jobs.rules import BASELINES

# The seeds that pick the settings, set the marks and test the methods are all different.
SEARCH_SEEDS, MARK_SEEDS = range(100, 104), range(200, 216)
FREE_VIOLATION = 0.02  # A setting is not marked down for less than this.


def runner(job, baseline):
    """(settings, seed) -> scores, compiled once."""

    @jax.jit
    def run(settings, seed):
        duals = BASELINES[baseline].duals(job, settings)
        params, values, _ = training.train(job, jax.random.key(seed), duals)
        return scoring.score(job, params, values)

    return lambda settings, seed: np.array(run(np.array(settings, np.float32), seed))


def best_of(job, results):
    """The key whose runs are best: by quality, once the bound is met, and by the path where that counts."""
    means = {key: scoring.Scores(*np.mean(runs, 0)) for key, runs in results.items()}
    unit = 1 if job.optimum else abs(min(means.values(), key=lambda s: (s.violation > scoring.ROOM, s.quality)).quality)

    def demerit(scores):
        path = scores.cumulative + scores.peak / 4 if job.path_counts else 0
        return scores.quality / unit + 10 * max(scores.violation - FREE_VIOLATION, 0) + path

    return min(means, key=lambda key: np.mean([demerit(scoring.Scores(*run)) for run in results[key]]))


def tune(job, baseline):
    """The best settings, and their scores on the seeds that set the marks.

    A grid of five decades for each setting is tried on one seed. From its best point, the search climbs by
    half decades and then by quarters, on four seeds, for as far as it gains.
    """
    run, centre = runner(job, baseline), BASELINES[baseline].settings.values()
    once = functools.cache(lambda powers, seed: run(10.0 ** np.array(powers), seed))

    def around(point, shifts):
        return itertools.product(*([power + shift for shift in shifts] for power in point))

    best = best_of(job, {point: [once(point, SEARCH_SEEDS[0])] for point in around(centre, range(-2, 3))})
    tried = {}
    for stride in (0.5, 0.25):
        while fresh := [point for point in around(best, (0, -stride, stride)) if point not in tried]:
            tried |= {point: [once(point, seed) for seed in SEARCH_SEEDS] for point in fresh}
            best = best_of(job, tried)
    settings = [float(f"{10.0**power:.3g}") for power in best]
    return settings, [run(settings, seed) for seed in MARK_SEEDS]


def record_for(job):
    """What marks.json holds for a job."""
    found = {baseline: tune(job, baseline) for baseline in (job.usual, "augmented")}
    better = best_of(job, {baseline: [np.median(runs, 0)] for baseline, (_, runs) in found.items()})
    baselines = {
        baseline: {
            "settings": dict(zip(BASELINES[baseline].settings, settings, strict=True)),
            "median": {k: float(f"{x:.4g}") for k, x in zip(scoring.Scores._fields, np.median(runs, 0), strict=True)},
        }
        for baseline, (settings, runs) in found.items()
    }
    return {"marks": scoring.marks_from(job, found[better][1]), "set by": better, "baselines": baselines}
