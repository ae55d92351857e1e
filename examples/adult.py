"""Train a Flax MLP on the Adult census data, with the gap in positive rates between the sexes at most 0.02.

Each batch is split over the local devices. Run from the repository's root: python -m examples.adult
"""

import argparse

import flax.linen as nn
import jax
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


def accuracy(params, data):
    return 1 - alx.rates.error_rate(model.apply(params, data.features), data.label).value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="adult.png", help="where to save the plot")
    args = parser.parse_args()
    training, test = adult_data.load()
    params = model.init(jax.random.key(args.seed), training.features[:1])

    free = alx.fit(
        terms, params, {"gap": alx.between(-1, 1)}, tx, STEPS, training, batch_size=BATCH
    )  # No gap exceeds 1.
    gap = terms(free.params, test)[1]["gap"].value
    print(f"Unconstrained: test accuracy {accuracy(free.params, test):.4f}, gap {gap:.4f}\n")

    # The gap reads no labels, and a claim does not lower the held-out loss. So the test labels are not fitted.
    duals = {"gap": alx.between(-BOUND, BOUND)}
    fair = alx.fit(terms, params, duals, tx, STEPS, training, batch_size=BATCH, held_out=test, confidence=0.95)
    print(f"On new data, with 95% confidence:\n{fair.report}\nTest accuracy {accuracy(fair.params, test):.4f}")
    alx.plot(fair).savefig(args.plot)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
