"""Jobs that fit a network by a pathwise gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import problems
from benchmarks.jobs.job import Job
from benchmarks.jobs.parts import cross_entropy, decaying_adam, dense, digits, layers, minibatch, mlp


def pruning():
    """Hard-concrete gates on the inputs of each layer of a digits MLP. The quality is the test error."""
    train, test = digits()
    sizes, temperature, low, high = (64, 32, 32, 10), 2 / 3, -0.1, 1.1
    splits = np.cumsum(sizes[:-2])

    def logits(params, x, noise):
        gates = (jax.nn.sigmoid((params["gates"] + noise) / temperature) * (high - low) + low).clip(0, 1)
        for i, (layer, gate) in enumerate(zip(params["layers"], jnp.split(gates, splits), strict=True)):
            x = dense(layer, (jax.nn.relu(x) if i else x) * gate[None])
        return x

    def density(params):
        is_open = jax.nn.sigmoid(params["gates"] - temperature * np.log(-low / high))
        return {"density": jnp.stack([part.mean() for part in jnp.split(is_open, splits)])}

    def draw(key, params, step):
        rows, gates = jax.random.split(key)
        return *minibatch(rows, train, 32), jax.random.logistic(gates, (sum(sizes[:-1]),))

    def terms(params, batch):
        x, y, noise = batch
        return cross_entropy(logits(params, x, noise), y).mean(), density(params)

    def evaluate(params):
        return jnp.mean(logits(params, test[0], 0.0).argmax(-1) != test[1]), density(params)

    def init(key):
        return {"layers": layers(key, sizes), "gates": jnp.ones(sum(sizes[:-1]))}

    bounds = {"density": ("at_most", np.full(3, 0.3, np.float32))}
    return Job(init, terms, draw, bounds, decaying_adam(0.02, 2000), 2000, 1, evaluate, "ascent")


def geco():
    """The least KL of a digits VAE whose squared error is at most 2.5. The mean image has 4.7."""
    (images, _), _ = digits()
    latents = 6

    def terms(params, batch):
        x, noise = batch
        mean, log_variance = jnp.split(mlp(params["encoder"], x, jax.nn.silu), 2, -1)
        decoded = mlp(params["decoder"], mean + jnp.exp(log_variance / 2) * noise, jax.nn.silu)
        kl = jnp.sum(mean**2 + jnp.exp(log_variance) - 1 - log_variance, -1) / 2
        return kl.mean(), {"error": jnp.sum((decoded - x) ** 2, -1).mean()}

    def draw(key, params, step):
        rows, noise = jax.random.split(key)
        return *minibatch(rows, (images,), 32), jax.random.normal(noise, (32, latents))

    def evaluate(params):
        x = jnp.tile(images, (4, 1))
        return terms(params, (x, jax.random.normal(jax.random.key(1), (len(x), latents))))

    def init(key):
        first, second = jax.random.split(key)
        return {"encoder": layers(first, (64, 24, 2 * latents), 0.1), "decoder": layers(second, (latents, 24, 64), 0.1)}

    bounds = {"error": ("at_most", np.float32(2.5))}
    return Job(init, terms, draw, bounds, decaying_adam(5e-3, 2000), 2000, 1, evaluate, "GECO")


def helmholtz():
    """A PINN for Δu + u = q on [−1, 1]², with u = 0 at 64 boundary points. The quality is the relative error."""
    side, one = np.linspace(-1, 1, 16, endpoint=False), np.ones(16)
    edge = jnp.asarray(np.hstack([[side, -one], [one, side], [-side, one], [-one, -side]]).T)
    grid = jnp.asarray(np.stack(np.meshgrid(*[np.linspace(-1, 1, 41)] * 2), -1).reshape(-1, 2))
    eigenvalue = 1 - 1.25 * np.pi**2

    def solution(x):
        return jnp.sin(np.pi * x[:, 0]) * jnp.cos(np.pi / 2 * x[:, 1])

    def helmholtz_operator(params, x):
        """Δu + u, with the derivatives carried forward through the two hidden layers."""
        first, second, last = params
        h = jnp.tanh(dense(first, x))
        slopes = [((1 - h**2) * row[None]) @ second[0] for row in first[0]]
        bend = (-2 * h * (1 - h**2) * jnp.sum(first[0] ** 2, 0, keepdims=True)) @ second[0]
        h = jnp.tanh(dense(second, h))
        bend = (1 - h**2) * (bend - 2 * h * (slopes[0] ** 2 + slopes[1] ** 2))
        return dense(last, bend + h)[:, 0]

    def terms(params, x):
        residual = helmholtz_operator(params, x) - eigenvalue * solution(x)
        return jnp.mean(residual**2), {"boundary": mlp(params, edge)[:, 0]}

    def evaluate(params):
        error = jnp.linalg.norm(mlp(params, grid)[:, 0] - solution(grid)) / jnp.linalg.norm(solution(grid))
        return error, {"boundary": mlp(params, edge)[:, 0]}

    def draw(key, params, step):
        return jax.random.uniform(key, (48, 2), minval=-1, maxval=1)

    def init(key):
        return layers(key, (2, 16, 16, 1))

    bounds = {"boundary": ("equal_to", np.zeros(64, np.float32))}
    return Job(init, terms, draw, bounds, decaying_adam(0.02, 2000), 2000, 1, evaluate, "fixed penalty", scale=1.0)


def learning_to_optimise():
    """A network maps x to the y of least ½yᵀQy + pᵀsin(y) with Ay = x. No finite λ makes mean |Ay − x| zero."""
    rng = np.random.default_rng(0)
    q, p, a = (jnp.asarray(x) for x in (rng.uniform(0.2, 1, 10), rng.uniform(0, 1, 10), rng.normal(size=(10, 5))))
    sample = jnp.asarray(rng.uniform(-1, 1, (2048, 5)))

    def terms(params, x):
        y = mlp(params, x, jax.nn.relu)
        return jnp.mean(y**2 @ q / 2 + jnp.sin(y) @ p), {"residual": abs(y @ a - x).mean()}

    return Job(
        init=lambda key: layers(key, (5, 32, 10)),
        terms=terms,
        draw=lambda key, params, step: jax.random.uniform(key, (32, 5), minval=-1, maxval=1),
        bounds={"residual": ("at_most", np.float32(0))},
        optimizer=decaying_adam(3e-3, 2000),
        steps=2000,
        repeats=1,
        evaluate=lambda params: terms(params, sample),
        usual="ascent",
        scale=0.5,  # The mean of |x|.
    )


def frozen_start():
    """A digits classifier starts outside its bound on |w|², and its learning rate is 0 for 500 steps."""
    data = tuple(jnp.asarray(array) for array in problems.digits(range(10)))

    def terms(params, batch):
        x, y = batch
        return cross_entropy(mlp(params, x), y).mean(), {"norm": optax.tree.norm(params, squared=True)}

    rate = optax.join_schedules([optax.constant_schedule(0.0), optax.cosine_decay_schedule(0.01, 1500)], [500])
    return Job(
        init=lambda key: optax.tree.scale(2.0, layers(key, (13, 16, 10))),
        terms=terms,
        draw=lambda key, params, step: minibatch(key, data, 32),
        bounds={"norm": ("at_most", np.float32(60))},
        optimizer=optax.adam(rate),
        steps=2000,
        repeats=1,
        evaluate=lambda params: terms(params, data),
        usual="PID",
    )


def lognormal_cost():
    """A regression pays for |w|² at a lognormal price of mean 1 and σ = 2.25, seen in batches of 64."""
    data, sigma = tuple(jnp.asarray(array) for array in problems.diabetes()), 2.25

    def terms(w, batch):
        x, y, price = batch
        return problems.squared_error(w, x, y), {"cost": jnp.mean(price) * (w @ w)}

    def draw(key, params, step):
        rows, price = jax.random.split(key)
        return *minibatch(rows, data, 64), jnp.exp(sigma * jax.random.normal(price, (64,)) - sigma**2 / 2)

    return Job(
        init=lambda key: 0.01 * jax.random.normal(key, (11,)),
        terms=terms,
        draw=draw,
        bounds={"cost": ("at_most", np.float32(0.05))},
        optimizer=decaying_adam(0.01, 3000),
        steps=3000,
        repeats=1,
        evaluate=lambda w: terms(w, (*data, 1.0)),
        usual="ascent",
    )
