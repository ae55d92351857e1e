"""Jobs from the literature with an equality or a worst case. They too were looked at while `auto` was designed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.jobs.job import Job, on_all
from benchmarks.jobs.parts import cross_entropy, decaying_adam, digits, layers, minibatch, mlp


def fisher_critic():
    """A Fisher GAN's critic, between two spirals: the greatest gap in its means, at a mean square of 1."""

    def sample(key, size):
        noise = jax.random.normal(key, (2, size, 3))
        angle = 1.2 * noise[..., :1] + jnp.array([[[0.0]], [[0.6]]])
        return (1 + 0.3 * noise[..., :1]) * jnp.concatenate([jnp.cos(angle), jnp.sin(angle)], -1) + 0.1 * noise[..., 1:]

    def terms(params, x):
        score = mlp(params, x, jax.nn.silu)[..., 0]
        return score[1].mean() - score[0].mean(), {"square": jnp.mean(score**2)}

    return Job(
        init=lambda key: layers(key, (2, 24, 24, 1)),
        terms=terms,
        draw=lambda key, params, step: sample(key, 32),
        bounds={"square": ("equal_to", np.float32(1))},
        optimizer=decaying_adam(5e-3, 1500),
        steps=1500,
        repeats=1,
        evaluate=on_all(terms, sample(jax.random.key(1), 8192)),
        usual="ascent",
    )


def swing_up():
    """A pendulum is swung upright with the least effort, by direct collocation: 60 equalities for its motion."""
    knots, interval = 30, 0.15

    def terms(path, batch):
        angle = jnp.concatenate([jnp.zeros(1), path["angle"], jnp.full(1, np.pi)])
        speed = jnp.pad(path["speed"], 1)
        slopes = jnp.stack([speed, -jnp.sin(angle) - 0.1 * speed])
        change = (slopes[:, 1:] + slopes[:, :-1]) / 2 + jnp.stack([jnp.zeros(knots), path["torque"]])
        defects = jnp.diff(jnp.stack([angle, speed])) - interval * change
        return interval * jnp.sum(path["torque"] ** 2), {"defects": defects.ravel()}

    def init(key):
        noise = 0.1 * jax.random.normal(key, (3, knots))
        return {
            "angle": jnp.linspace(0, np.pi, knots + 1)[1:-1] + noise[0, 1:],
            "speed": noise[1, 1:],
            "torque": noise[2],
        }

    return Job(
        init=init,
        terms=terms,
        draw=lambda key, params, step: None,
        bounds={"defects": ("equal_to", np.zeros(2 * knots, np.float32))},
        optimizer=decaying_adam(0.03, 2000),
        steps=2000,
        repeats=1,
        evaluate=on_all(terms, None),
        usual="nuPI",
        scale=0.1,  # The angle's mean change from one knot to the next.
    )


def whitened_embedding():
    """Three features of digits that noise changes least, whose covariance must be the identity."""
    (images, _), _ = digits()
    upper = np.triu_indices(3)

    def terms(params, batch):
        x, noise = batch
        first, second = mlp(params, x[None] + 0.2 * noise, jax.nn.relu)
        return jnp.sum((first - second) ** 2, -1).mean(), {"covariance": jnp.cov(first.T)[upper]}

    def draw(key, params, step):
        rows, noise = jax.random.split(key)
        return *minibatch(rows, (images,), 64), jax.random.normal(noise, (2, 64, 64))

    everything = jnp.tile(images, (4, 1))
    return Job(
        init=lambda key: layers(key, (64, 24, 3)),
        terms=terms,
        draw=draw,
        bounds={"covariance": ("equal_to", np.eye(3, dtype=np.float32)[upper])},
        optimizer=decaying_adam(3e-3, 1500),
        steps=1500,
        repeats=1,
        evaluate=on_all(terms, (everything, jax.random.normal(jax.random.key(1), (2, *everything.shape)))),
        usual="nuPI",
        scale=1.0,
    )


def robust_classifier():
    """The least clean loss on digits, with a loss of at most 0.9 under a one-step attack of size 0.12."""
    train, _ = digits()

    def terms(params, batch):
        x, y = batch

        def loss(x):
            return cross_entropy(mlp(params, x, jax.nn.relu), y).mean()

        clean, slope = jax.value_and_grad(loss)(x)
        return clean, {"attacked": loss(x + 0.12 * jnp.sign(jax.lax.stop_gradient(slope)))}

    return Job(
        init=lambda key: layers(key, (64, 24, 10)),
        terms=terms,
        draw=lambda key, params, step: minibatch(key, train, 32),
        bounds={"attacked": ("at_most", np.float32(0.9))},
        optimizer=decaying_adam(0.01, 1500),
        steps=1500,
        repeats=1,
        evaluate=on_all(terms, train),
        usual="ascent",
    )


def tail_risk():
    """A network trades 8 assets on a signal, by SGD with momentum. Its mean loss in the worst tenth must be under 1."""
    random = np.random.default_rng(0)
    forecast, mixing = jnp.asarray(0.1 * random.normal(size=(4, 8))), jnp.eye(8) + random.normal(size=(8, 8)) / 8

    def sample(key, size):
        noise = jax.random.normal(key, (size, 13))
        signal = noise[:, :4]
        return signal, 0.05 + jnp.tanh(signal) @ forecast + jnp.exp(0.4 * noise[:, 4:5]) * (noise[:, 5:] @ mixing)

    def terms(params, batch):
        signal, returns = batch
        losses = -jnp.sum(mlp(params["policy"], signal) * returns, -1)
        return losses.mean(), {"tail": params["quantile"] + 10 * jax.nn.relu(losses - params["quantile"]).mean()}

    return Job(
        init=lambda key: {"policy": layers(key, (4, 16, 8), last=0.1), "quantile": jnp.zeros(())},
        terms=terms,
        draw=lambda key, params, step: sample(key, 128),
        bounds={"tail": ("at_most", np.float32(1))},
        optimizer=optax.sgd(optax.cosine_decay_schedule(0.01, 1500), momentum=0.9),
        steps=1500,
        repeats=1,
        evaluate=on_all(terms, sample(jax.random.key(1), 50_000)),
        usual="PID",
        path_counts=True,
    )


JOBS = {
    "critic": fisher_critic,
    "swing-up": swing_up,
    "whitening": whitened_embedding,
    "robust": robust_classifier,
    "tail-risk": tail_risk,
}
