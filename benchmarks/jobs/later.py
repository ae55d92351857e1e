"""Five more kinds of job from the literature. Like those in `further`, they inform the design of `auto`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import alx
from benchmarks.jobs.job import Job, on_all
from benchmarks.jobs.parts import cross_entropy, decaying_adam, dense, digits, layers, minibatch, mlp


def early_exits():
    """A digits classifier may halt after any of four narrow blocks. It may use 1.1 of them on average."""
    train, _ = digits()
    depth, width = 4, 6

    def terms(params, batch):
        x, y = batch
        hidden, going_on, loss, used = jnp.zeros((len(x), width)), 1.0, 0.0, 0.0
        for i, (block, head) in enumerate(params):
            hidden += jnp.tanh(dense(block, jnp.concatenate([x, hidden], -1)))
            out = dense(head, hidden)
            halts = jax.nn.sigmoid(out[:, 0]) if i < depth - 1 else 1.0
            loss, used = loss + going_on * halts * cross_entropy(out[:, 1:], y), used + going_on
            going_on *= 1 - halts
        return loss.mean(), {"blocks": used.mean()}

    def init(key):
        keys = jax.random.split(key, (depth, 2))
        return [(*layers(first, (64 + width, width)), *layers(second, (width, 11))) for first, second in keys]

    return Job(
        init=init,
        terms=terms,
        draw=lambda key, params, step: minibatch(key, train, 32),
        bounds={"blocks": ("at_most", np.float32(1.1))},
        optimizer=decaying_adam(3e-3, 1000),
        steps=1000,
        repeats=1,
        evaluate=on_all(terms, train),
        usual="ascent",
    )


def entropy_flow():
    """A flow of greatest entropy on the simplex, with a given mean of each log-share. The answer is a Dirichlet."""
    concentration = jnp.array([1.0, 2.0, 3.0])
    mean_logs = jax.scipy.special.digamma(concentration) - jax.scipy.special.digamma(concentration.sum())

    def terms(params, z):
        log_volume = 0.0
        for coupling in params:
            shift, log_scale = mlp(coupling, z[:, :1]).T
            z, log_volume = jnp.stack([z[:, 1] * jnp.exp(log_scale) + shift, z[:, 0]], -1), log_volume + log_scale
        logs = jax.nn.log_softmax(jnp.pad(z, ((0, 0), (0, 1))))
        return -jnp.mean(log_volume + logs.sum(-1)), {"moments": logs.mean(0)}

    return Job(
        init=lambda key: [layers(part, (1, 8, 2), last=0.1) for part in jax.random.split(key, 2)],
        terms=terms,
        draw=lambda key, params, step: jax.random.normal(key, (128, 2)),
        bounds={"moments": ("equal_to", np.asarray(mean_logs))},
        optimizer=decaying_adam(5e-3, 1500),
        steps=1500,
        repeats=1,
        evaluate=on_all(terms, jax.random.normal(jax.random.key(1), (50_000, 2))),
        usual="nuPI",
    )


def offline_policy():
    """A policy climbs a fixed critic, by sampled actions, within a mean squared distance of the logged ones."""
    critic, behaviour = layers(jax.random.key(2), (6, 16, 1)), layers(jax.random.key(3), (4, 8, 2))

    def sample(key, params, size):
        noise = jax.random.normal(key, (size, 8))
        state = noise[:, :4]
        return state, mlp(behaviour, state) + 0.2 * noise[:, 4:6], mlp(params, state) + 0.3 * noise[:, 6:]

    def terms(params, batch):
        state, logged, tried = batch
        action, worth = mlp(params, state), mlp(critic, jnp.concatenate([state, tried], -1))[:, 0]
        advantage = worth - mlp(critic, jnp.concatenate([state, jax.lax.stop_gradient(action)], -1))[:, 0]
        log_p = -jnp.sum((tried - action) ** 2, -1) / (2 * 0.3**2)
        loss = alx.Measurement(-worth.mean(), surrogate=-jnp.mean(advantage * log_p))
        return loss, {"distance": jnp.sum((action - logged) ** 2, -1).mean()}

    return Job(
        init=lambda key: layers(key, (4, 24, 2), last=0.1),
        terms=terms,
        draw=lambda key, params, step: sample(key, params, 64),
        bounds={"distance": ("at_most", np.float32(0.3))},
        optimizer=optax.adam(optax.linear_schedule(3e-3, 0.0, 600)),
        steps=600,
        repeats=1,
        evaluate=lambda params: on_all(terms, sample(jax.random.key(1), params, 50_000))(params),
        usual="SAC",
    )


def acyclic_graph():
    """A linear causal model of 8 variables, by least squares, with a smooth measure of its cycles held near 0."""
    size, random = 8, np.random.default_rng(0)
    truth = np.triu(random.uniform(0.5, 1, (size, size)) * random.choice([-1, 0, 0, 0, 1], (size, size)), 1)
    data = jnp.asarray(random.normal(size=(2000, size)) @ np.linalg.inv(np.eye(size) - truth))

    def terms(weights, batch):
        (x,), weights = batch, weights * (1 - jnp.eye(size))
        cycles = jnp.trace(jnp.linalg.matrix_power(jnp.eye(size) + weights**2 / size, size)) - size
        return jnp.sum((x - x @ weights) ** 2, -1).mean() / 2, {"cycles": cycles}

    return Job(
        init=lambda key: 0.01 * jax.random.normal(key, (size, size)),
        terms=terms,
        draw=lambda key, params, step: minibatch(key, (data,), 64),
        bounds={"cycles": ("at_most", np.float32(0.01))},
        optimizer=decaying_adam(0.01, 2000),
        steps=2000,
        repeats=1,
        evaluate=on_all(terms, (data,)),
        usual="GECO",
    )


def heat_sink():
    """A network lays out conductor on a heated plate with one cold spot. It may cover 40% of the plate."""
    side = 7
    cells = np.arange(side**2).reshape(side, side)
    ends = np.hstack([[cells[:-1].ravel(), cells[1:].ravel()], [cells[:, :-1].ravel(), cells[:, 1:].ravel()]])
    differences = jnp.asarray(np.eye(side**2)[ends[0]] - np.eye(side**2)[ends[1]])
    sink = jnp.diag(jnp.zeros(side**2).at[side // 2].set(1.0))
    places = jnp.asarray(np.stack(np.meshgrid(*[np.linspace(-2, 2, side)] * 2), -1).reshape(-1, 2))

    def terms(params, batch):
        density = jax.nn.sigmoid(mlp(params, places)[:, 0])
        conductance = 0.01 + density[ends].mean(0) ** 3
        system = differences.T @ (conductance[:, None] * differences) + sink
        return jnp.linalg.solve(system, jnp.full(side**2, side**-2)).mean(), {"area": density.mean()}

    return Job(
        init=lambda key: layers(key, (2, 16, 16, 1), last=0.1),
        terms=terms,
        draw=lambda key, params, step: None,
        bounds={"area": ("at_most", np.float32(0.4))},
        optimizer=decaying_adam(0.01, 500),
        steps=500,
        repeats=1,
        evaluate=on_all(terms, None),
        usual="PID",
    )


JOBS = {
    "exits": early_exits,
    "flow": entropy_flow,
    "offline": offline_policy,
    "acyclic": acyclic_graph,
    "heat-sink": heat_sink,
}
