"""The jobs that were looked at while `auto` was designed."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import problems
from benchmarks.jobs import networks, policies
from benchmarks.jobs.job import Job

JOBS = {
    "kl": policies.kl_budget,
    "ppo": policies.safe_ppo,
    "pruning": networks.pruning,
    "geco": networks.geco,
    "pinn": networks.helmholtz,
    "l2o": networks.learning_to_optimise,
    "frozen": networks.frozen_start,
    "lognormal": networks.lognormal_cost,
}

SHORT_RUN = 150


@functools.cache
def certified(name):
    problem = problems.PROBLEMS[name]()
    return problem, problems.certify(problem)


def convex(name, optimizer):
    """An exact problem in 150 steps. The quality is the loss's relative distance from the certified optimum.

    The rates are ones at which λ, fixed at its KKT value, passes.
    """
    problem, optimum = certified(name)
    data = [jnp.asarray(array) for array in problem.data]
    rate = 0.05 if optimizer == "adam" else 0.5 / optimum.curvature

    def terms(x, batch):
        return problem.evaluate(x, *data)

    def evaluate(x):
        loss, values = terms(x, None)
        return abs(loss / optimum.loss - 1), values

    return Job(
        init=lambda key: jnp.asarray(problem.start) + 0.01 * jax.random.normal(key, problem.start.shape),
        terms=terms,
        draw=lambda key, params, step: None,
        bounds={name: (kind, np.asarray(bound, np.float32)) for name, (kind, bound) in problem.bounds.items()},
        optimizer=getattr(optax, optimizer)(optax.cosine_decay_schedule(rate, SHORT_RUN)),
        steps=SHORT_RUN,
        repeats=1,
        evaluate=evaluate,
        usual="nuPI",
        optimum=optimum,
    )


CONVEX = {
    f"{short}-{optimizer}": functools.partial(convex, name, optimizer)
    for optimizer in ("adam", "sgd")
    for short, name in {
        "ridge": "ridge",
        "norm": "least norm, small multiplier",
        "transport": "transport",
        "die": "Jaynes's die",
        "classes": "class losses",
    }.items()
}
