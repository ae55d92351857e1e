"""Train a Flax MLP on the Adult census data, with the gap in positive rates between the sexes at most 0.02.

It runs data-parallel over the local devices. Run from the repository's root: python -m examples.adult
"""

import argparse

import flax.linen as nn
import jax
import numpy as np
import optax

import alx
from examples import adult_data

BOUND, STEPS, BATCH = 0.02, 3000, 256


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.relu(nn.Dense(64)(x)))[:, 0]


model = MLP()
tx = optax.adam(optax.cosine_decay_schedule(1e-3, STEPS, alpha=0.1))


def terms(params, data):
    """The loss, and the men's positive rate less the women's."""
    logits = model.apply(params, data.features)
    loss = optax.sigmoid_binary_cross_entropy(logits, data.label).mean()
    return loss, {"gap": alx.rates.demographic_parity(logits, data.male)}


def train(data, duals, seed, terms=terms):
    """The last parameters and duals, and the metrics of every step."""

    def run(rows, data, params, duals):
        def step(state, rows):
            params, opt_state, duals = state
            batch = jax.tree.map(lambda column: column[rows], data)
            _, grads, duals = alx.value_and_grad(terms, axis_name="devices")(params, duals, batch)
            updates, opt_state = tx.update(grads, opt_state, params)
            return (optax.apply_updates(params, updates), opt_state, duals), alx.metrics(duals)

        (params, _, duals), history = jax.lax.scan(step, (params, tx.init(params), duals), rows)
        return params, duals, history

    devices, params = jax.local_device_count(), model.init(jax.random.key(seed), data.features[:1])
    rows = np.random.default_rng(seed).integers(len(data.label), size=(STEPS, devices, -(-BATCH // devices)))
    replicas = jax.pmap(run, "devices", in_axes=(1, None, None, None))(rows, data, params, duals)
    return jax.tree.map(lambda leaf: np.asarray(leaf)[0], replicas)


def accuracy(params, data):
    return 1 - alx.rates.error_rate(model.apply(params, data.features), data.label).value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="adult.png", help="where to save the plot")
    args = parser.parse_args()
    training, test = adult_data.load()
    print(f"Training on {jax.local_device_count()} device(s)")
    free, _, _ = train(training, {"gap": alx.between(-1, 1)}, args.seed)  # No gap exceeds 1.
    print(f"Unconstrained: test accuracy {accuracy(free, test):.4f}, gap {terms(free, test)[1]['gap'].value:.4f}")
    params, duals, history = train(training, {"gap": alx.between(-BOUND, BOUND)}, args.seed)
    alx.plot(history | {"gap/multiplier": history["gap/price"]}).savefig(args.plot)  # λ, averaged.
    print(f"Constrained: test accuracy {accuracy(params, test):.4f}; saved {args.plot}\n")

    params, report = alx.finish(params, terms, duals, batches=[training])
    print(f"On the training set:\n{report}\nTest accuracy {accuracy(params, test):.4f}\n")
    # With a confidence the loss is not lowered, and the gap reads no labels. So the test labels are not fitted.
    params, report = alx.finish(params, terms, duals, confidence=0.95, batches=[test])
    print(f"On new data, with 95% confidence:\n{report}\nTest accuracy {accuracy(params, test):.4f}")


if __name__ == "__main__":
    main()
