"""`auto`, untuned, beside `phr` and `pid` with the best of seven gains for every problem and scale.

Run from the repository's root: python -m benchmarks.tuning
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import alx
from benchmarks import problems

STEPS = 3000
LOSS_SCALES, CONSTRAINT_SCALES = (1e-2, 1.0, 1e2), (1e-3, 1.0, 1e3)
GAINS = 10.0 ** np.arange(-3, 4)  # Times |optimal loss| / bound², so the sweep is centred for every scale.
METHODS = {
    "auto": lambda gain: alx.methods.auto(),
    "auto, no loss given": lambda gain: alx.methods.auto(),
    "phr": lambda gain: alx.methods.phr(gain, gain / 50),
    "pid": lambda gain: alx.methods.pid(gain, gain / 50),
}
SETTINGS = [("Adam", "decaying"), ("Adam", "constant"), ("SGD", "decaying"), ("SGD", "constant")]


def train(problem, optimum, method, optimizer, decays, loss_scale, constraint_scale, gain):
    """The last iterate's worst relative error in loss and bounds, and its multipliers' relative error."""
    data = [jnp.asarray(array) for array in problem.data]
    bounds = {name: constraint_scale * jnp.asarray(bound) for name, (_, bound) in problem.bounds.items()}
    gains = {name: gain * loss_scale * abs(optimum.loss) / jnp.max(bound**2) for name, bound in bounds.items()}
    duals = {
        name: getattr(alx, kind)(bounds[name], method=METHODS[method](gains[name]))
        for name, (kind, _) in problem.bounds.items()
    }
    rate = 0.01 if optimizer == "Adam" else 0.2 / optimum.curvature
    cosine = optax.cosine_decay_schedule(1.0, STEPS)
    tx = getattr(optax, optimizer.lower())(lambda step: rate * jnp.where(decays, cosine(step), 1))

    def step(carry, rows):
        x, opt_state, duals = carry

        def objective(x):
            loss, values = problem.evaluate(x, *(array[rows] if problem.batch else array for array in data))
            penalty, violations = alx.penalty(duals, optax.tree.scale(constraint_scale, values))
            return loss_scale * loss + penalty, (loss_scale * loss, violations)

        gradient, (loss, violations) = jax.grad(objective, has_aux=True)(x)
        update, opt_state = tx.update(gradient, opt_state)
        duals, _ = alx.observe(duals, violations, loss=None if "no loss" in method else loss)
        return (x + update, opt_state, duals), None

    x = jnp.asarray(problem.start)
    batches = jax.random.randint(jax.random.key(0), (STEPS, problem.batch or 1), 0, len(data[0]) if data else 1)
    (x, _, duals), _ = jax.lax.scan(step, (x, tx.init(x), duals), batches)
    loss, values = problem.evaluate(x, *data)
    errors, misses = [abs(loss / optimum.loss - 1)], [0.0]
    for name, violation in problems.violations(problem, values).items():
        kind, bound = problem.bounds[name]
        errors.append((abs(violation) if kind == "equal_to" else violation) / abs(bound))
        if optimum.multipliers is not None and optimum.largest_multiplier > 0:
            found = duals[name].multiplier * constraint_scale / loss_scale
            misses.append(abs(found - optimum.multipliers[name]) / optimum.largest_multiplier)
    return [jnp.nan_to_num(jnp.hstack(parts), nan=jnp.inf).max() for parts in (errors, misses)]


def outcomes(problem, optimum, method, optimizer):
    """Errors by (decaying or constant, scales, gain)."""
    scales = list(itertools.product(LOSS_SCALES if optimizer == "Adam" else [1.0], CONSTRAINT_SCALES))
    gains = [1.0] if "auto" in method else GAINS
    runs = [(decays, *scale, gain) for decays in (True, False) for scale in scales for gain in gains]
    sweep = jax.jit(jax.vmap(lambda *run: train(problem, optimum, method, optimizer, *run)))
    return np.reshape(sweep(*map(jnp.array, zip(*runs, strict=True))), (2, 2, len(scales), len(gains)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS))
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
            for optimizer, rate in SETTINGS:
                if rate == "decaying":
                    errors, misses = outcomes(problem, optimum, method, optimizer)
                passes = (errors[int(rate == "constant")] <= 0.02).any(-1)
                passed[method, (optimizer, rate)] += list(passes)
                if problem.batch is None and optimum.multipliers is not None and "auto" in method:
                    accurate[method, (optimizer, rate)] += list(misses[int(rate == "constant"), :, 0] <= 0.05)
                line += f" {passes.sum()}"
        print(line, flush=True)
    for title, table in (("Passes", passed), ("Exact problems with λ within 5%", accurate)):
        print(f"\n| {title} | " + " | ".join(", ".join(setting) for setting in SETTINGS) + " |")
        for method in args.methods:
            cells = [table[method, setting] for setting in SETTINGS]
            if cells[0]:
                print(f"| {method} | " + " | ".join(f"{sum(cell)} of {len(cell)}" for cell in cells) + " |")


if __name__ == "__main__":
    main()
