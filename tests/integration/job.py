"""One training job that uses every feature, for the tests of scale-out and of checkpoints."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import alx

ROWS, STEPS, BATCH = 64, 30, 16
DUALS = {
    "dense": alx.init(np.full(2, 0.1)),
    "gap": alx.between(-0.01, 0.01, method=alx.methods.phr()),
    "rows": alx.at_most(0.1, shape=ROWS),
}


def batches():
    random = np.random.default_rng(0)
    x, index = random.normal(size=(ROWS, 8)).astype(np.float32), random.integers(ROWS, size=(STEPS, BATCH))
    return {"x": x[index], "y": x[index, 0] + 1, "group": x[index, 0] > 0.5, "index": index}


def predict(params, batch):
    return (jnp.tanh(batch["x"][:, :, None] * params["w"][None]) * params["v"][None]).sum((1, 2))


def optimizer(axis_name=None, many=False):
    """A multiplier and a projection, both on the batch; with `many`, the projection is matrix-free."""

    def equality(params, batch):
        shift = predict(params, batch).mean() - 0.2
        return shift, (params["w"] ** 2).sum(0) - 1 if many else (params["w"] ** 2).sum() - 80

    def inequality(params, batch):
        return params["v"].sum() - 0.1

    inner = alx.projected(optax.sgd(0.02, momentum=0.5), equality, inequality=inequality, axis_name=axis_name)
    spread = alx.at_most(0.01, method=alx.methods.pid())
    return alx.constrained(inner, lambda p, batch: (predict(p, batch) ** 2).mean(), spread, axis_name=axis_name)


def start():
    w, v = np.random.default_rng(1).normal(size=(2, 8, 80)).astype(np.float32)
    params = {"w": jnp.asarray(w / np.linalg.norm(w, axis=0)), "v": jnp.asarray(v / 30)}
    return params, optimizer().init(params), DUALS


def step(state, batch, axis_name=None, many=False):
    params, opt_state, duals = state
    mean = (lambda x: lax.pmean(x, axis_name)) if axis_name else (lambda x: x)

    def objective(params):
        out = predict(params, batch)
        errors = (out - batch["y"]) ** 2
        values = {
            "dense": jnp.stack([out.mean(), errors.mean()]),
            "gap": alx.rates.demographic_parity(out, batch["group"]),
            "rows": alx.Measurement(errors, index=batch["index"]),
        }
        penalty, violations = alx.penalty(duals, values, axis_name=axis_name)
        return mean(errors.mean()) + penalty / 10, (errors.mean(), violations)

    grads, (loss, violations) = jax.grad(objective, has_aux=True)(params)
    updates, opt_state = optimizer(axis_name, many).update(mean(grads), opt_state, params, constraint_args=(batch,))
    options = {
        "num_examples": len(batch["y"]),
        "update_examples": 4 * BATCH,
        "loss": loss,
        "axis_name": axis_name,
    }
    return optax.apply_updates(params, updates), opt_state, alx.observe(duals, violations, **options)[0]


def run(state, batches, **options):
    return lax.scan(lambda state, batch: (step(state, batch, **options), None), state, batches)[0]


def outcome(state):
    params, opt_state, duals = state
    return jax.device_get((params, opt_state.duals.multiplier, {name: dual.multiplier for name, dual in duals.items()}))
