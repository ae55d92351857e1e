"""`auto`, untuned, beside published rules with the best settings for every problem.

Run from the repository's root: python -m benchmarks.tuning
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import alx
from alx import methods
from benchmarks import problems
from benchmarks.jobs.training import with_gradients, with_no_loss, with_values_only

STEPS, TOLERANCE = 3000, 0.02
LOSS_SCALES, CONSTRAINT_SCALES = (1e-2, 1.0, 1e2), (1e-3, 1.0, 1e3)
SETTINGS = [("Adam", "decaying"), ("Adam", "constant"), ("SGD", "decaying"), ("SGD", "constant")]


PATHS = {"auto, value_and_grad": with_gradients, "auto": with_values_only, "auto, no loss given": with_no_loss}

# (gain, ratio, λ's unit, v's unit) -> (method, first λ). The units are |optimal loss| / bound, and the bound.
BASELINES = {
    "phr": lambda gain, ratio, lam, v: (methods.phr(gain * lam / v, gain * lam / v / ratio), 0.0),
    "pid": lambda gain, ratio, lam, v: (methods.pid(gain * lam / v, gain * lam / v / ratio), 0.0),
    "nu_pi": lambda gain, ratio, lam, v: (methods.nu_pi(gain * lam / v, gain * lam / v / ratio), 0.0),
    "multiplicative": lambda gain, ratio, lam, v: (methods.multiplicative(optax.sgd(1 / v / ratio)), gain * lam),
    "restarts": lambda gain, ratio, lam, v: (methods.lagrangian(optax.sgd(gain * lam / v / 50), restarts=True), 0.0),
}
ONE_SIDED = ("multiplicative", "restarts")
GAINS, RATIOS = (1.0, 0.1, 10.0, 0.01, 100.0, 1e-3, 1e3), (50.0, 5.0, 500.0)  # The likeliest first.


def train(problem, optimum, method, adam, decays, loss_scale, constraint_scale, gain, ratio):
    """The last iterate's worst relative error in loss and bounds, and its multipliers' relative error."""
    data = [jnp.asarray(array) for array in problem.data]

    def state(kind, bound):
        bound = constraint_scale * jnp.asarray(bound)
        if method in PATHS:
            return getattr(alx, kind)(bound)
        size = abs(bound).max()
        rule, first = BASELINES[method](gain, ratio, loss_scale * abs(optimum.loss) / size, size)
        return getattr(alx, kind)(bound, method=rule, multiplier_init=first)

    def terms(x, rows):
        loss, values = problem.evaluate(x, *(array[rows] if problem.batch else array for array in data))
        return loss_scale * loss, optax.tree.scale(constraint_scale, values)

    def step(carry, inputs):
        (x, moments, duals), (rows, decay) = carry, inputs
        gradient, duals, _ = PATHS.get(method, with_values_only)(terms, x, duals, rows)
        normalised, moments = optax.scale_by_adam().update(gradient, moments)
        update = jnp.where(adam, 0.01 * normalised, 0.2 / optimum.curvature * gradient)  # One program for both.
        return (x - jnp.where(decays, decay, 1) * update, moments, duals), None

    x = jnp.asarray(problem.start)
    start = x, optax.scale_by_adam().init(x), {name: state(*bound) for name, bound in problem.bounds.items()}
    batches = jax.random.randint(jax.random.key(0), (STEPS, problem.batch or 1), 0, len(data[0]) if data else 1)
    cosine = optax.cosine_decay_schedule(1.0, STEPS)(jnp.arange(STEPS))
    (x, _, duals), _ = jax.lax.scan(step, start, (batches, cosine))
    loss, values = problem.evaluate(x, *data)
    errors, misses = [abs(loss / optimum.loss - 1)], [0.0]
    for name, violation in problems.violations(problem, values).items():
        kind, bound = problem.bounds[name]
        errors.append((abs(violation) if kind == "equal_to" else violation) / abs(bound))
        if optimum.multipliers is not None and optimum.largest_multiplier > 0:
            found = duals[name].multiplier * constraint_scale / loss_scale
            misses.append(abs(found - optimum.multipliers[name]) / optimum.largest_multiplier)
    return [jnp.nan_to_num(jnp.hstack(parts), nan=jnp.inf).max() for parts in (errors, misses)]


def outcomes(problem, optimum, method):
    """For each of `SETTINGS`, whether each run passes, and whether `auto`'s λ ends within 5%.

    `auto` runs at every scale. A baseline runs at scale 1 only, as its sweep would move with the scale, and
    passes if any of its settings does.
    """
    if method in ONE_SIDED and any(kind == "equal_to" for kind, _ in problem.bounds.values()):
        return [([], [])] * len(SETTINGS)
    run, results = jax.jit(lambda *arguments: train(problem, optimum, method, *arguments)), []
    for optimizer, rate in SETTINGS:
        setting = optimizer == "Adam", rate == "decaying"
        if method in PATHS:
            scales = itertools.product(LOSS_SCALES if optimizer == "Adam" else [1.0], CONSTRAINT_SCALES)
            errors, misses = np.transpose([run(*setting, *scale, 1.0, 1.0) for scale in scales])
            is_exact = problem.batch is None and optimum.multipliers is not None
            results.append((list(errors <= TOLERANCE), list(misses <= 0.05) if is_exact else []))
        else:
            sweep = itertools.product(GAINS, RATIOS[:1] if method == "restarts" else RATIOS)
            results.append(([any(run(*setting, 1.0, 1.0, *point)[0] <= TOLERANCE for point in sweep)], []))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=[*PATHS, *BASELINES], choices=[*PATHS, *BASELINES])
    parser.add_argument("--held-out", action="store_true", help="the problems not looked at while designing auto")
    args = parser.parse_args()
    passed = {(method, setting): [] for method in args.methods for setting in SETTINGS}
    accurate = {key: [] for key in passed}
    print("Passes, by method, for", ", ".join(" ".join(setting) for setting in SETTINGS))
    for name, make in (problems.HELD_OUT if args.held_out else problems.PROBLEMS).items():
        problem = make()
        optimum = problems.certify(problem)
        line = f"{name:30} largest λ {optimum.largest_multiplier:<8.2g}"
        for method in args.methods:
            line += f" | {method}"
            for setting, (passes, near) in zip(SETTINGS, outcomes(problem, optimum, method), strict=True):
                passed[method, setting] += passes
                accurate[method, setting] += near
                line += f" {sum(passes) if passes else '-'}"
        print(line, flush=True)
    for title, table in (("Passes", passed), ("Exact problems with λ within 5%", accurate)):
        print(f"\n| {title} | " + " | ".join(", ".join(setting) for setting in SETTINGS) + " |")
        for method in args.methods:
            cells = [table[method, setting] for setting in SETTINGS]
            if cells[0]:
                print(f"| {method} | " + " | ".join(f"{sum(cell)} of {len(cell)}" for cell in cells) + " |")


if __name__ == "__main__":
    main()
