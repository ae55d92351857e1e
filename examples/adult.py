"""Train a Flax MLP on the Adult census data, with the gap in positive rates between the sexes at most 0.02.

It runs data-parallel over the local devices. Run from the repository's root: python -m examples.adult
"""

import argparse
import functools

import flax.linen as nn
import jax
import numpy as np
import optax
from jax import lax

import alx
from examples import adult_data

BOUND, STEPS, BATCH, CHECK_EVERY = 0.02, 3000, 256, 25


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.relu(nn.Dense(64)(x)))[:, 0]


model = MLP()
tx = optax.adam(optax.cosine_decay_schedule(1e-3, STEPS, alpha=0.1))


def measure(params, data, axis_name=None):
    """The loss, the accuracy, and the men's positive rate less the women's."""
    logits = model.apply(params, data.features)
    loss = optax.sigmoid_binary_cross_entropy(logits, data.label).mean()
    gap = alx.rates.demographic_parity(logits, data.male, axis_name=axis_name)
    return loss, ((logits > 0) == data.label).mean(), {"gap": gap}


def train_step(state, batch, measure):
    params, opt_state, duals = state

    def objective(params):
        loss, _, values = measure(params, batch, "devices")
        penalty, violations = alx.penalty(duals, values, axis_name="devices")
        return lax.pmean(loss, "devices") + penalty, (loss, violations)

    grads, (loss, violations) = jax.grad(objective, has_aux=True)(params)
    updates, opt_state = tx.update(lax.pmean(grads, "devices"), opt_state, params)
    duals, _ = alx.observe(duals, violations, loss=loss, axis_name="devices")
    return (optax.apply_updates(params, updates), opt_state, duals), alx.metrics(duals)


@functools.cache
def compiled(measure):
    steps = functools.partial(lax.scan, functools.partial(train_step, measure=measure))

    def check(best, params, duals, data):
        loss, _, values = measure(params, data)
        return alx.keep_best(best, params, loss, duals, values)

    return jax.pmap(steps, "devices"), jax.jit(check)


def train(data, duals, seed, measure=measure, log=print):
    """The best model whose gap on all of `data` is within bounds, the last duals, and the metrics."""
    steps, check = compiled(measure)
    devices, random = jax.local_device_count(), np.random.default_rng(seed)
    params = model.init(jax.random.key(seed), data.features[:1])
    best, history, on_device = alx.init_best(params), [], jax.device_put(data)
    state = jax.tree.map(lambda leaf: np.stack([leaf] * devices), (params, tx.init(params), duals))
    for step in range(CHECK_EVERY, STEPS + 1, CHECK_EVERY):
        rows = random.integers(len(data.label), size=(CHECK_EVERY, devices, -(-BATCH // devices))).swapaxes(0, 1)
        state, metrics = steps(state, adult_data.Data(*(column[rows] for column in data)))
        (params, _, duals), metrics = jax.tree.map(lambda leaf: np.asarray(leaf)[0], (state, metrics))
        best = check(best, params, duals, on_device)
        history.append(metrics)
        if step % 500 == 0:
            gap, multiplier = metrics["gap/value"].mean(), metrics["gap/multiplier"][-1]
            log(f"  step {step:4}  gap in recent batches {gap:6.3f}  multiplier {multiplier:.3f}")
    return best, duals, jax.tree.map(lambda *chunks: np.concatenate(chunks), *history)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="adult.png", help="where to save the plot")
    args = parser.parse_args()
    training, test = adult_data.load()
    table = [f"{'':14} test accuracy  training gap  held-out gap"]
    # No gap exceeds 1, so the first run is unconstrained.
    for name, bound in (("unconstrained", 1.0), ("constrained", BOUND)):
        print(f"Training {name} on {jax.local_device_count()} device(s)")
        best, duals, history = train(training, {"gap": alx.between(-bound, bound)}, args.seed)
        (_, _, values), (_, accuracy, held_out) = measure(best.params, training), measure(best.params, test)
        table.append(f"{name:14} {accuracy:13.4f}  {values['gap'].value:12.4f}  {held_out['gap'].value:12.4f}")
    print(f"\nThe constrained model, on the whole training set:\n{alx.report(duals, values)}\n")
    print("\n".join(table))
    alx.plot(history).savefig(args.plot)
    print(f"\nSaved {args.plot}")


if __name__ == "__main__":
    main()
