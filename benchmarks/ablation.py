"""What `auto` loses when each of its clauses is switched off.

Run from the repository's root: python -m benchmarks.ablation
"""

import argparse
import collections
import functools
from unittest import mock

import jax
import numpy as np

from alx.methods.self_tuning import constants
from benchmarks import hazards, problems, tuning
from benchmarks.jobs import design, further, scoring, strict, training

NEVER = 1e30
# Each constant, with the value at which its clause does nothing.
OFF = {
    "FAINT": 0,
    "HURRY": 0,
    "LEAD": 0,
    "ROUGH_LEAD": constants.LEAD,
    "FORESIGHT": NEVER,
    "HOLD": 0,
    "NEWCOMER": 1,
    "LEAP": 0,
    "ARRIVED": NEVER,
    "SHARE": NEVER,
    "IDLE": 0,
    "JOLT": 0,
    "CALMING": NEVER,
    "RECOVERY": 0,
    "DAMPING": 0,
    "CHANCE": 0,
    "CREEP": 1,
    "MARGIN": 1e6,
    "DOUBT": 0,
    "TRUST": 0,
    "LATE": NEVER,
    "CATCH_UP": 0,
    "MOST_BEHIND": NEVER,
    "HELD": NEVER,
    "UNMET": 1,
    "VANISHING": NEVER,
    "FLAT": 0,
    "UNSEEN_OPPOSITION": 0,
    "OUTLIER": 1e15,
    "WARY": constants.OUTLIER,
    "DIVERGENCE": NEVER,
    "YOUNG": 0,
    "SEARCH": 0,
    "RACING": NEVER,
    "LAST_GUESS": 1e15,
}
PATHS = {"gradients": training.with_gradients, "values": training.with_values_only, "no loss": tuning.with_no_loss}
MANY_ROWS = ("hard margin", "class losses, noisy", "principal axis")  # Of the tuning benchmark's problems.


def switchable(function):
    """function(*args) as (switch, *args), compiled once for all switches. None switches nothing off."""

    @jax.jit
    def traced(values, *args):
        jax.clear_caches()  # alx's own jitted functions must be traced again, to see these values.
        try:
            with mock.patch.multiple(constants, **values):
                return function(*args)
        finally:
            jax.clear_caches()

    def values(switch):
        return {name: np.float32(OFF[name] if name == switch else getattr(constants, name)) for name in OFF}

    @functools.cache
    def compiled(*types):
        return traced.lower(values(None), *jax.tree.unflatten(types[0], types[1:])).compile()

    def run(switch, *args):
        leaves, structure = jax.tree.flatten(args)
        types = (jax.ShapeDtypeStruct(np.shape(leaf), np.asarray(leaf).dtype) for leaf in leaves)
        return jax.device_get(compiled(structure, *types)(values(switch), *args))

    return run


def hazard_trials(path):
    run = switchable(functools.partial(hazards.run, PATHS[path]))
    return {
        name: lambda switch, h=hazard: [h.is_right(*run(switch, hazards.arrays(h.setting)))]
        for name, hazard in hazards.HAZARDS.items()
    }


def job_trial(name, path, seeds):
    job = scoring.job_named(name)

    def scores(seed):
        params, values, _ = training.train(job, jax.random.key(seed), training.duals_of(job), PATHS[path])
        return scoring.score(job, params, values)

    run = switchable(scores)
    return lambda switch: [not scoring.misses(name, run(switch, np.int32(seed))) for seed in range(seeds)]


def problem_trial(name, path):
    problem = problems.PROBLEMS[name]()
    method = {"gradients": "auto, value_and_grad", "values": "auto", "no loss": "auto, no loss given"}[path]
    optimum = problems.certify(problem)
    run = switchable(lambda adam: tuning.train(problem, optimum, method, adam, True, 1.0, 1.0, 1.0, 1.0)[0])
    return lambda switch: [run(switch, np.bool_(adam)) <= tuning.TOLERANCE for adam in (True, False)]


def trials(seeds, quick):
    """(name, path, switch -> whether each run passes)."""
    for path in PATHS:
        yield from ((name, path, trial) for name, trial in hazard_trials(path).items())
        yield from ((name, path, problem_trial(name, path)) for name in MANY_ROWS)
    for path in () if quick else ("gradients", "values"):
        yield from ((name, path, job_trial(name, path, seeds)) for name in design.JOBS | further.JOBS | strict.JOBS)
        yield from ((name, path, job_trial(name, path, 1)) for name in design.CONVEX)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--quick", action="store_true", help="leave out the jobs")
    args = parser.parse_args()
    passes, changes, runs = collections.Counter(), collections.defaultdict(list), 0
    for name, path, trial in trials(args.seeds, args.quick):
        whole = trial(None)
        runs, passes[None] = runs + len(whole), passes[None] + sum(whole)
        if not all(whole):
            print(f"The whole rule passes {sum(whole)} of {len(whole)} on {name} ({path})", flush=True)
        for switch in OFF:
            count = sum(trial(switch))
            passes[switch] += count
            if count != sum(whole):
                changes[switch].append(f"{name} ({path}) {count - sum(whole):+}")
    print(f"\nThe whole rule passes {passes[None]} of {runs} runs.\n\n| Without | Passes | Changes |\n|---|---|---|")
    for switch in OFF:
        print(f"| `{switch}` | {passes[switch]} | {'; '.join(changes[switch])} |")


if __name__ == "__main__":
    main()
