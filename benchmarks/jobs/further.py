"""Further kinds of job from the literature. Like those in design.py, they were looked at while `auto` was designed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import alx
from benchmarks.jobs.job import Job, on_all
from benchmarks.jobs.parts import cross_entropy, decaying_adam, dense, digits, layers, minibatch, mlp


def classifier(x, y):
    """A small MLP, trained with no constraint."""
    optimizer, params = optax.adam(0.02), layers(jax.random.key(0), (64, 16, 10))

    def step(carry, _):
        params, state = carry
        gradient = jax.grad(lambda p: cross_entropy(mlp(p, x), y).mean() + 1e-3 * optax.tree.norm(p, squared=True))
        updates, state = optimizer.update(gradient(params), state)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), length=200)[0][0]


def entropy_target():
    """SAC's actor on a fixed critic: a squashed Gaussian over 3 actions, with an entropy of at least −3."""
    best = layers(jax.random.key(0), (4, 8, 3))

    def terms(params, batch):
        state, noise = batch[:, :4], batch[:, 4:]
        mean, log_std = jnp.split(mlp(params, state, jax.nn.relu), 2, -1)
        raw = mean + jnp.exp(log_std.clip(-10, 2)) * noise
        log_slope = 2 * (np.log(2) - raw - jax.nn.softplus(-2 * raw))
        entropy = jnp.sum(noise**2 / 2 + np.log(2 * np.pi) / 2 + log_std.clip(-10, 2) + log_slope, -1)
        regret = 20 * jnp.sum((jnp.tanh(raw) - jnp.tanh(mlp(best, state))) ** 2, -1)
        return regret.mean(), {"entropy": entropy.mean()}

    return Job(
        init=lambda key: layers(key, (4, 32, 6), last=0.1),
        terms=terms,
        draw=lambda key, params, step: jax.random.normal(key, (32, 7)),
        bounds={"entropy": ("at_least", np.float32(-3))},
        optimizer=optax.adam(1e-3),
        steps=2000,
        repeats=1,
        evaluate=on_all(terms, jax.random.normal(jax.random.key(1), (8192, 7))),
        usual="SAC",
    )


def rate_distortion():
    """Learned transform coding of digits: the least distortion at 12 bits an image, under a logistic prior."""
    (images, _), _ = digits()

    def terms(params, batch):
        x, noise = batch
        code = dense(params["encoder"][0], x - 0.3) + noise
        width = jnp.exp(params["log_width"])[None]
        mass = jax.nn.sigmoid((0.5 - abs(code)) / width) - jax.nn.sigmoid((-0.5 - abs(code)) / width)
        distortion = jnp.mean((mlp(params["decoder"], code, jax.nn.silu) - x) ** 2)
        return distortion, {"bits": -jnp.log2(mass + 1e-9).sum(-1).mean()}

    def draw(key, params, step):
        rows, noise = jax.random.split(key)
        return *minibatch(rows, (images,), 32), jax.random.uniform(noise, (32, 10)) - 0.5

    def init(key):
        first, second = jax.random.split(key)
        networks = {"encoder": layers(first, (64, 10)), "decoder": layers(second, (10, 24, 64), 0.1)}
        return networks | {"log_width": jnp.zeros(10)}

    evaluate = on_all(terms, (images, jax.random.uniform(jax.random.key(1), (len(images), 10)) - 0.5))
    bounds = {"bits": ("at_most", np.float32(12))}
    return Job(init, terms, draw, bounds, decaying_adam(0.01, 1500), 1500, 1, evaluate, "GECO")


def sparse_autoencoder():
    """A dictionary of 48 atoms for digits, with 6 active on average. An L1 norm stands in for the count."""
    (images, _), _ = digits()
    images = images - images.mean(0)

    def terms(params, batch):
        (x,), (encoder, decoder) = batch, params
        code = jax.nn.relu(dense(encoder, x))
        size = code @ jnp.linalg.norm(decoder[0], axis=1)
        active = alx.Measurement(jnp.where(code > 0, 1.0, 0.0).sum(-1).mean(), surrogate=size.mean())
        return jnp.sum((dense(decoder, code) - x) ** 2, -1).mean(), {"active": active}

    return Job(
        init=lambda key: layers(key, (64, 48, 64), last=0.3),
        terms=terms,
        draw=lambda key, params, step: minibatch(key, (images,), 32),
        bounds={"active": ("at_most", np.float32(6))},
        optimizer=decaying_adam(5e-3, 1500),
        steps=1500,
        repeats=1,
        evaluate=on_all(terms, (images,)),
        usual="KL controller",
    )


def neyman_pearson():
    """An MLP on two overlapping spirals: the fewest false alarms with at most 5% of positives missed."""

    def sample(key, size):
        noise = jax.random.normal(key, (2, size, 3))
        angle = 2.5 + noise[..., :1]
        arm = angle * jnp.concatenate([jnp.cos(angle), jnp.sin(angle)], -1) * jnp.array([[[-1.0]], [[1.0]]])
        return (arm + 0.9 * noise[..., 1:]) / 2

    def wrong_side(params, x):
        return mlp(params, x)[..., 0] * jnp.array([[1.0], [-1.0]])

    def terms(params, x):
        margin = wrong_side(params, x)
        hard, soft = jnp.where(margin > 0, 1.0, 0.0).mean(1), jax.nn.softplus(margin).mean(1)
        return soft[0], {"missed": alx.Measurement(hard[1], surrogate=soft[1])}

    def evaluate(params):
        alarms, missed = jnp.mean(wrong_side(params, sample(jax.random.key(1), 20_000)) > 0, 1)
        return alarms, {"missed": missed}

    return Job(
        init=lambda key: layers(key, (2, 16, 16, 1)),
        terms=terms,
        draw=lambda key, params, step: sample(key, 48),
        bounds={"missed": ("at_most", np.float32(0.05))},
        optimizer=decaying_adam(0.01, 1500),
        steps=1500,
        repeats=1,
        evaluate=evaluate,
        usual="ascent",
    )


def adversarial_examples():
    """The least change to each of 16 digits that gives the next class a lead of 2 logits, in 500 steps."""
    train, (x, y) = digits()
    model, x, target = classifier(*train), x[:16], jax.nn.one_hot((y[:16] + 1) % 10, 10)

    def terms(change, batch):
        logits = mlp(model, x + change)
        lead = jnp.sum(logits * target, -1) - jnp.where(target > 0, -jnp.inf, logits).max(-1)
        return jnp.sum(change**2, -1).mean(), {"lead": lead}

    return Job(
        init=lambda key: 0.01 * jax.random.normal(key, x.shape),
        terms=terms,
        draw=lambda key, params, step: None,
        bounds={"lead": ("at_least", np.full(16, 2, np.float32))},
        optimizer=decaying_adam(0.02, 500),
        steps=500,
        repeats=1,
        evaluate=on_all(terms, None),
        usual="ascent",
    )


def load_balance():
    """A top-1 mixture of 4 linear experts on digits. No expert may get over 30% of the images."""
    train, _ = digits()

    def terms(params, batch):
        x, y = batch
        router = jax.nn.softmax(dense(params["router"][0], x))
        chosen = jax.nn.one_hot(router.argmax(-1), 4)
        logits = jnp.einsum("ne,nec->nc", chosen * router, dense(params["experts"][0], x).reshape(-1, 4, 10))
        loss = cross_entropy(logits, y).mean() + 1e-3 * optax.tree.norm(params, squared=True)
        return loss, {"load": alx.Measurement(chosen.mean(0), surrogate=router.mean(0))}

    def init(key):
        first, second = jax.random.split(key)
        return {"router": layers(first, (64, 4)), "experts": layers(second, (64, 40))}

    return Job(
        init=init,
        terms=terms,
        draw=lambda key, params, step: minibatch(key, train, 48),
        bounds={"load": ("at_most", np.full(4, 0.3, np.float32))},
        optimizer=decaying_adam(0.01, 1500),
        steps=1500,
        repeats=1,
        evaluate=on_all(terms, train),
        usual="PID",
    )


def forgetting_budget():
    """A digits classifier learns transposed digits by SGD with momentum. Its old loss must stay under 0.2."""
    (x, y), _ = digits()
    start, data = classifier(x, y), (x, x.reshape(-1, 8, 8).swapaxes(1, 2).reshape(-1, 64), y)

    def terms(params, batch):
        old, new, y = batch
        return cross_entropy(mlp(params, new), y).mean(), {"old loss": cross_entropy(mlp(params, old), y).mean()}

    return Job(
        init=lambda key: start,
        terms=terms,
        draw=lambda key, params, step: minibatch(key, data, 32),
        bounds={"old loss": ("at_most", np.float32(0.2))},
        optimizer=optax.sgd(optax.warmup_cosine_decay_schedule(0.0, 0.005, 50, 1000), momentum=0.9),
        steps=1000,
        repeats=1,
        evaluate=on_all(terms, data),
        usual="PID",
        path_counts=True,
    )


JOBS = {
    "sac": entropy_target,
    "coding": rate_distortion,
    "sae": sparse_autoencoder,
    "neyman-pearson": neyman_pearson,
    "adversarial": adversarial_examples,
    "experts": load_balance,
    "forgetting": forgetting_budget,
}
