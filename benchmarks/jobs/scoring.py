"""The four scores of a run, and the marks that they are held to."""

import functools
import json
import pathlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from benchmarks.jobs import design, further, held_out, later, strict

MARKS = pathlib.Path(__file__).with_name("marks.json")
STRETCHES = 25  # The path is averaged over this many equal stretches, so that a batch's noise is no violation.
ROOM, ROOM_AT_PEAK, DEVIATIONS = 0.05, 0.2, 2


class Scores(NamedTuple):
    """Lower is better. Violations are the worst element's, as a share of the job's scale."""

    quality: float
    violation: float  # The true one, at the last parameters.
    peak: float  # Of the worst stretch.
    cumulative: float  # The mean over the stretches.


def excess(job, values):
    """The worst relative violation, or 0, for each entry on the values' first axis."""
    worst = 0.0
    for name, (kind, bound) in job.bounds.items():
        bound = jnp.asarray(bound)[None]
        gap = values[name] - bound
        gap = {"at_most": gap, "at_least": -gap, "equal_to": abs(gap)}[kind] / (job.scale or abs(bound))
        worst = jnp.maximum(worst, gap.reshape(len(gap), -1).max(1))
    return worst


def score(job, params, values):
    """The scores, from the last parameters and {name: the value at each draw or step}. It runs under jit."""
    quality, last = job.evaluate(params)
    path = excess(job, jax.tree.map(lambda v: v.reshape(STRETCHES, -1, *v.shape[1:]).mean(1), values))
    scores = quality, excess(job, jax.tree.map(lambda v: v[None], last))[0], path.max(), path.mean()
    return Scores(*(jnp.where(jnp.isfinite(x), x, jnp.inf) for x in scores))


def marks_from(job, runs):
    """The marks that a baseline's runs set: their median, plus two standard deviations, plus 5%.

    The deviation is estimated from the median absolute one, so that one bad seed does not lower the bar.
    The 5% is of the median for the quality, and of the job's scale for violations. The peak gets 20%,
    since a tuned rule can start from the right λ and never cross the bound. Where the optimum is
    certified, the marks are 5% from it and from the bound.
    """
    if job.optimum is not None:
        return {"quality": ROOM, "violation": ROOM}
    median, spread = np.median(runs, 0), stats.median_abs_deviation(runs, scale="normal")
    marks = median + DEVIATIONS * spread + np.array([ROOM * abs(median[0]), ROOM, ROOM_AT_PEAK, ROOM])
    counted = Scores._fields if job.path_counts else Scores._fields[:2]
    return {name: float(f"{mark:.4g}") for name, mark in zip(counted, marks, strict=False)}


def tuned():
    return json.loads(MARKS.read_text())


def misses(name, scores):
    """The names of the scores that are over their marks."""
    return [field for field, mark in tuned()[name]["marks"].items() if not getattr(scores, field) <= mark]


@functools.cache
def job_named(name):
    return (design.JOBS | design.CONVEX | further.JOBS | strict.JOBS | later.JOBS | held_out.JOBS)[name]()


def judge(name, params, values):
    """(whether the run passes, its scores), from the last parameters and the values in the job's own units."""
    scores = Scores(*map(float, score(job_named(name), params, values)))
    return not misses(name, scores), scores
