"""`auto`, with no setting given and with the best of three, against the marks of rules that were tuned for each job.

Run from the repository's root: python -m benchmarks.jobs
"""

import argparse
import functools
import itertools
import json

import jax
import numpy as np

import alx
from benchmarks.jobs import design, further, held_out, later, scoring, search, strict, training
from benchmarks.jobs.job import in_units

# (Factor on the loss, factor on the constraint, offset of the loss). Each seed takes the next.
UNITS = [(1.0, 1.0, 0.0), (1e3, 1e-2, 0.0), (1e-2, 1e3, 100.0)]
PATHS = {"gradients": training.with_gradients, "values": training.with_values_only}
BEST_OF_THREE = "best-of-three"
METHODS = [*PATHS, BEST_OF_THREE, "usual", "augmented"]


@functools.lru_cache(maxsize=len(PATHS))
def auto_runner(name, path):
    """(seed, settings of `auto`) -> scores. One compiled program serves all the settings."""
    job = scoring.job_named(name)

    @jax.jit
    def run(method, seed, loss_scale, value_scale, offset):
        posed = in_units(job, loss_scale, value_scale, offset)
        duals = training.duals_of(posed, method=method)
        params, values, _ = training.train(posed, jax.random.key(seed), duals, PATHS[path])
        return scoring.score(job, params, jax.tree.map(lambda value: value / value_scale, values))

    return lambda seed, **settings: np.array(run(alx.methods.auto(**settings), seed, *UNITS[seed % len(UNITS)]))


def best_of_three(name, seed):
    """The first of the settings of `alx.fit(tries=3)` that passes, with gradients. If none does, the default."""
    job, run = scoring.job_named(name), auto_runner(name, "gradients")
    default = run(seed)
    others = {"gain": 0.3, "approach_steps": job.steps * job.repeats // 2}, {"gain": 3.0}
    runs = itertools.chain([default], (run(seed, **settings) for settings in others))
    return next((scores for scores in runs if not scoring.misses(name, scoring.Scores(*scores))), default)


def runs_of(name, method, seeds):
    """Baselines run in the units that they were tuned in, as a user would tune them again for others."""
    if method in PATHS:
        return list(map(auto_runner(name, method), range(seeds)))
    if method == BEST_OF_THREE:
        return [best_of_three(name, seed) for seed in range(seeds)]
    job = scoring.job_named(name)
    baseline = job.usual if method == "usual" else method
    run, settings = search.runner(job, baseline), scoring.tuned()[name]["baselines"][baseline]["settings"]
    return [run(list(settings.values()), seed) for seed in range(seeds)]


def tune(names):
    for name in names:
        record = search.record_for(scoring.job_named(name))
        print(name, json.dumps(record, ensure_ascii=False), flush=True)
        lines = [f'"{job}": {json.dumps(entry)}' for job, entry in (scoring.tuned() | {name: record}).items()]
        scoring.MARKS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def compare(groups, methods, seeds):
    print("| Job | Method | Passes | Quality | Violation | Peak | Cumulative | Missed |\n" + "|---" * 8 + "|")
    passes = {(group, method): [] for group in groups for method in methods}
    for group, names in groups.items():
        for name in names:
            marks = scoring.tuned()[name]["marks"]
            cells = [f"{marks[field]:.3g}" if field in marks else "" for field in scoring.Scores._fields]
            print(f"| {name} | the mark | | {' | '.join(cells)} | |")
            for method in methods:
                runs = runs_of(name, method, seeds)
                missed = [scoring.misses(name, scoring.Scores(*run)) for run in runs]
                passes[group, method] += [not fields for fields in missed]
                medians = " | ".join(f"{median:.3g}" for median in np.median(runs, 0))
                fields = ", ".join(sorted({field for fields in missed for field in fields}))
                print(f"| | {method} | {missed.count([])} of {seeds} | {medians} | {fields} |", flush=True)
    print("\nScores are medians over the seeds.")
    for (group, method), runs in passes.items():
        if runs:
            print(f"{group}, {method}: {sum(runs)} of {len(runs)} ({np.mean(runs):.0%})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", help="names of jobs, or of the groups: design, further, later, convex")
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--tune", action="store_true", help="tune the baselines again, and rewrite marks.json")
    parser.add_argument("--held-out", action="store_true", help="the jobs not looked at while designing auto")
    args = parser.parse_args()
    seen = {"design": design.JOBS, "further": further.JOBS | strict.JOBS, "later": later.JOBS, "convex": design.CONVEX}
    groups = {"held-out": held_out.JOBS} if args.held_out else seen
    if args.jobs:
        known = [*groups, *(name for names in groups.values() for name in names)]
        if unknown := set(args.jobs) - set(known):
            parser.error(f"no job is named {', '.join(unknown)}; choose from {', '.join(known)}")
        groups = {group: [n for n in names if {n, group} & set(args.jobs)] for group, names in groups.items()}
    if args.tune:
        tune([name for names in groups.values() for name in names])
    else:
        compare(groups, args.methods, args.seeds)


if __name__ == "__main__":
    main()
