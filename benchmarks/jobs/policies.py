"""Jobs trained by a policy gradient, where the violation on the way matters as well as the end."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import alx
from benchmarks.jobs.job import Job
from benchmarks.jobs.parts import layers, mlp


def kl_budget():
    """Fine-tune a policy that answers 16 prompts with 4 tokens of 8, within 1 nat of where it began."""
    rng = np.random.default_rng(0)
    prompts = jnp.asarray(rng.normal(size=(16, 8)))

    def log_policy(params):
        return jax.nn.log_softmax(mlp(params, prompts).reshape(16, 4, 8))

    start = layers(jax.random.key(0), (8, 16, 32))
    reference = log_policy(start)
    rewards = jnp.asarray(0.4 * rng.normal(size=(1, 4, 8)) + 0.3 * rng.normal(size=(16, 4, 8)))
    rewards -= jnp.sum(jnp.exp(reference) * rewards, -1, keepdims=True)  # So the mean reward starts at 0.

    def draw(key, params, step):
        return jax.nn.one_hot(jax.random.categorical(key, log_policy(params)[None], shape=(8, 16, 4)), 8)

    def terms(params, answers):
        def total(table):
            return jnp.sum(answers * table[None], (2, 3))

        def expected(outcome):
            advantage = jax.lax.stop_gradient(outcome - outcome.mean(0, keepdims=True))
            return alx.Measurement(outcome.mean(), surrogate=jnp.mean(advantage * log_p))

        log_p = total(log_policy(params))
        return expected(-total(rewards)), {"kl": expected(log_p - total(reference))}

    def evaluate(params):
        log_p = log_policy(params)
        return -jnp.sum(jnp.exp(log_p) * rewards) / 16, {"kl": jnp.sum(jnp.exp(log_p) * (log_p - reference)) / 16}

    rate = optax.warmup_cosine_decay_schedule(0.0, 5e-3, 20, 200, 5e-4)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))
    bounds = {"kl": ("at_most", np.float32(1))}
    return Job(lambda key: start, terms, draw, bounds, optimizer, 200, 1, evaluate, "KL controller", path_counts=True)


def safe_ppo():
    """Drive for 20 steps on a ring road whose speed limit varies. Each step above the limit costs 1."""
    horizon, discount, clip = 20, 0.8, 0.2
    lag = np.arange(horizon)[None] - np.arange(horizon)[:, None]
    to_go = jnp.asarray(np.where(lag >= 0, discount**lag, 0))

    def log_density(params, seen, action):
        z = (action - mlp(params["mean"], seen)[..., 0]) * jnp.exp(-params["log_std"])
        return -(z**2) / 2 - params["log_std"]

    def rollout(key, params, episodes):
        def move(state, noise):
            place, speed = state
            seen = jnp.stack([jnp.sin(place), jnp.cos(place), speed], -1)
            action = mlp(params["mean"], seen)[:, 0] + jnp.exp(params["log_std"]) * noise
            speed = 0.6 * speed + 0.4 * action
            cost = jnp.where(speed > 0.7 + 0.3 * jnp.sin(place), 1.0, 0.0)
            return (place + 0.5 * speed, speed), (seen, action, speed - 0.3 * action**2, cost)

        start = jnp.linspace(0, 2 * np.pi, episodes, endpoint=False), jnp.zeros(episodes)
        return jax.lax.scan(move, start, jax.random.normal(key, (horizon, episodes)))[1]

    def draw(key, params, step):
        seen, action, reward, cost = rollout(key, params, 32)
        gain, harm = (to_go @ (x - x.mean(1, keepdims=True)) for x in (reward, cost))
        totals = reward.sum(0).mean(), cost.sum(0).mean()
        return seen, action, log_density(params, seen, action), gain / gain.std(), harm, totals

    def terms(params, batch):
        seen, action, old, gain, harm, (reward, cost) = batch
        ratio = jnp.exp(log_density(params, seen, action) - old)

        def pessimistic(advantage):
            return jnp.maximum(ratio * advantage, ratio.clip(1 - clip, 1 + clip) * advantage).mean()

        loss = alx.Measurement(-reward, surrogate=pessimistic(-gain))
        return loss, {"cost": alx.Measurement(cost, surrogate=pessimistic(harm))}

    def evaluate(params):
        _, _, reward, cost = rollout(jax.random.key(1), params, 2048)
        return -reward.sum(0).mean(), {"cost": cost.sum(0).mean()}

    def init(key):
        return {"mean": layers(key, (3, 16, 1), last=0.01), "log_std": jnp.float32(-0.7)}

    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(optax.linear_schedule(3e-3, 0.0, 600)))
    bounds = {"cost": ("at_most", np.float32(4))}
    return Job(init, terms, draw, bounds, optimizer, 150, 4, evaluate, "PID", path_counts=True)
