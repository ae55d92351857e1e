"""alx on a `Problem`, at its defaults: one run for each bound, and nothing to choose."""

import time

import numpy as np
import optax

import alx
from benchmarks.published.adult_problem import BATCH, BOUNDS, RATE, STEPS, load


def arguments(problem, duals):
    """What `fit` and `frontier` take."""
    training, options = load()[0], {"num_groups": problem.count, "overall": True}

    def terms(params, batch):
        features, label, groups = batch
        logits = features @ params["weight"] + params["bias"]
        loss = optax.sigmoid_binary_cross_entropy(logits, label).mean()
        if problem.criterion == "parity":
            return loss, alx.rates.demographic_parity(logits, groups, **options)
        return loss, alx.rates.equalized_odds(logits, label, groups, **options)

    params = {"weight": np.zeros(training.features.shape[1], np.float32), "bias": np.float32(0)}
    adam = optax.adam(optax.cosine_decay_schedule(RATE, STEPS))
    return terms, params, duals, adam, STEPS, (training.features, training.label, problem.groups(training))


def within(problem, bound):
    return alx.between(-bound, bound, shape=(problem.count,) if problem.criterion == "parity" else (2, problem.count))


def measured(problem, result, seconds, bound):
    weight, bias = np.asarray(result.params["weight"]), float(result.params["bias"])
    return problem.candidate(lambda data: data.features @ weight + bias > 0, seconds, f"bound={bound:g}")


def fit(problem, bound):
    given, start = arguments(problem, within(problem, bound)), time.process_time()
    result = alx.fit(*given, batch_size=BATCH, progress=False)
    return measured(problem, result, time.process_time() - start, bound)


def untuned(problem):
    """The bounds share one compilation, so each model is charged an equal share of the time."""
    given, start = arguments(problem, [within(problem, bound) for bound in BOUNDS]), time.process_time()
    results = alx.frontier(*given, batch_size=BATCH, progress=False)
    seconds = (time.process_time() - start) / len(BOUNDS)
    return [measured(problem, result, seconds, bound) for result, bound in zip(results, BOUNDS, strict=True)]
