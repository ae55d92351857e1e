"""Fine-tune distilgpt2 under two KL budgets, with `auto` and with the adaptive KL controller of Ziegler et al. (2019).

The job is that of examples/kl_budget.py, and needs the `lm` extra. One batch's KL is noisy, so the final KL is measured
on fresh completions, and the peak is the greatest mean over 10 updates in a row.

Run from the repository's root: python -m benchmarks.kl_budget
"""

import argparse
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax

import alx
from examples import kl_budget

FIRST = {0.3: 0.7, 3.0: 0.33}  # For each budget, 1.5 times the coefficient that an earlier run settled around.
PEAK_WINDOW = 10


def adaptive_kl(budget, first, horizon):
    """β ← β·(1 + clip(KL / budget − 1, ±0.2) / horizon), from β = `first`."""
    as_logarithm = optax.stateless(lambda step, _: jnp.log1p(step))
    steps = optax.chain(optax.clip(0.2 * budget), optax.sgd(1 / (horizon * budget)), as_logarithm)
    return alx.at_most(budget, method=alx.methods.multiplicative(steps), multiplier_init=first)


def run(name, dual, budget, args):
    model, _, adapters, task, (train_key, test_key) = kl_budget.start(args.model, args.seed)
    began = time.process_time()
    adapters, duals, history = kl_budget.train(train_key, model, adapters, task, {"kl": dual}, args.updates)
    seconds = time.process_time() - began
    after = kl_budget.evaluate(test_key, model, adapters, task)
    batches = history["kl"].mean(axis=1) / budget
    peak = np.convolve(batches, np.ones(PEAK_WINDOW) / PEAK_WINDOW, "valid").max()
    final = after["kl"] / budget
    print(
        f"{name}, budget {budget:g}: KL/budget {kl_budget.mean_and_error(final)}, peak {peak:.2f} "
        f"(one batch {batches.max():.2f}), reward {kl_budget.mean_and_error(after['reward'])}, "
        f"last multiplier {history['multiplier'][-1]:.3f}, {seconds:.0f} CPU s, "
        f"target {'met' if abs(final.mean() - 1) <= 0.1 and peak <= 1.5 else 'missed'}\n{alx.report(duals)}",
        flush=True,
    )
    if args.logs:
        kl, reward = history["kl"], history["reward"].mean(axis=1)
        columns = kl.mean(axis=1), kl.std(axis=1, ddof=1) / kl.shape[1] ** 0.5, reward, history["multiplier"]
        path = args.logs / f"{name}_budget{budget:g}_seed{args.seed}.csv"
        np.savetxt(path, np.stack(columns, 1), "%.5g", ",", header="kl,kl_error,reward,multiplier", comments="")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--methods", nargs="+", choices=["auto", "adaptive"], default=["auto", "adaptive"])
    parser.add_argument("--budgets", nargs="+", type=float, default=list(FIRST))
    parser.add_argument("--first", type=float, help="the controller's first coefficient; by default the tuned one")
    parser.add_argument("--horizon", type=float, default=40.0, help="the controller's horizon, in updates")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--updates", type=int, default=kl_budget.UPDATES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=Path, help="a folder for each run's figures at every update")
    args = parser.parse_args()
    if "adaptive" in args.methods and args.first is None and not FIRST.keys() >= set(args.budgets):
        parser.error(f"The controller is tuned only for the budgets {list(FIRST)}. Give --first.")
    if args.logs:
        args.logs.mkdir(parents=True, exist_ok=True)
    for budget in args.budgets:
        if "auto" in args.methods:
            run("auto", alx.at_most(budget), budget, args)
        if "adaptive" in args.methods:
            first = FIRST[budget] if args.first is None else args.first
            name = f"adaptive_first{first:g}_horizon{args.horizon:g}"
            run(name, adaptive_kl(budget, first, args.horizon), budget, args)


if __name__ == "__main__":
    main()
