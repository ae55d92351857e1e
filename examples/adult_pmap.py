"""The classifier of adult.py, with the training step written out and run under `pmap`.

Run from the repository's root: python -m examples.adult_pmap
"""

import jax
import numpy as np
import optax

import alx
from examples import adult_data
from examples.adult import BATCH, BOUND, STEPS, accuracy, model, terms, tx


def step(state, batch):
    """`terms` sees one device's rows. `value_and_grad` pools the loss, the gap and the gradient over the devices."""
    params, opt_state, duals = state
    _, grads, duals = alx.value_and_grad(terms, axis_name="devices")(params, duals, batch)
    updates, opt_state = tx.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, duals


def train(data, seed=0):
    """The finished parameters, and the report on the training data."""

    def run(state, data, rows):
        return jax.lax.scan(lambda state, rows: (step(state, jax.tree.map(lambda x: x[rows], data)), None), state, rows)

    devices, params = jax.local_device_count(), model.init(jax.random.key(seed), data.features[:1])
    rows = np.random.default_rng(seed).integers(len(data.label), size=(devices, STEPS, BATCH // devices))
    state = params, tx.init(params), {"gap": alx.between(-BOUND, BOUND)}
    replicas, _ = jax.pmap(run, "devices", in_axes=(None, None, 0))(state, data, rows)
    params, _, duals = jax.tree.map(lambda leaf: np.asarray(leaf)[0], replicas)  # Every device holds the same state.
    return alx.finish(params, terms, duals, batches=[data])


def main():
    training, test = adult_data.load()
    print(f"Training on {jax.local_device_count()} device(s)")
    params, report = train(training)
    print(f"{report}\nTest accuracy {accuracy(params, test):.4f}")


if __name__ == "__main__":
    main()
