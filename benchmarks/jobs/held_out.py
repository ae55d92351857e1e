"""Kinds of job from the literature that `auto` is not run on until its design is fixed.

They were shaped with the two baselines alone. No test may run `auto` on them, and a job that informs a change to
`auto` moves to `later`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import alx
from benchmarks.jobs.job import Job, on_all
from benchmarks.jobs.parts import decaying_adam, layers, mlp


def power_control():
    """A network sets the powers of 4 radio links that interfere, for the greatest total rate over fading channels.

    Each link needs a mean rate of 1 bit, and the mean power may be 30% of the greatest.

    References:
        Eisen, Zhang, Chamon, Lee and Ribeiro, Learning optimal resource allocations in wireless systems, 2019.
    """
    links = 4
    mean_gains = jnp.asarray(np.where(np.eye(links), np.diag([30.0, 15.0, 6.0, 4.0]), 1.5))

    def sample(key, size):
        return jax.random.exponential(key, (size, links, links))

    def terms(params, fading):
        power = jax.nn.sigmoid(mlp(params, fading.reshape(len(fading), -1) - 1))
        received = fading * mean_gains[None] * power[:, None]
        signal = jnp.sum(received * jnp.eye(links)[None], -1)
        rates = jnp.log2(1 + signal / (1 + received.sum(-1) - signal)).mean(0)
        return -rates.sum(), {"rates": rates, "power": power.mean()}

    return Job(
        init=lambda key: layers(key, (links**2, 16, links), last=0.1),
        terms=terms,
        draw=lambda key, params, step: sample(key, 32),
        bounds={"rates": ("at_least", np.ones(links, np.float32)), "power": ("at_most", np.float32(0.3))},
        optimizer=optax.adam(2e-3),
        steps=2000,
        repeats=1,
        evaluate=on_all(terms, sample(jax.random.key(1), 20_000)),
        usual="ascent",
    )


def truthful_auction():
    """A network sells two items to one bidder, for the most revenue. A false bid may gain 0.005 on average.

    The best false bid is sought on a grid.

    References:
        Dütting, Feng, Narasimhan, Parkes and Ravindranath, Optimal auctions through deep learning, 2019.
    """
    false_bids = jnp.asarray(np.stack(np.meshgrid(*[np.linspace(0, 1, 6)] * 2), -1).reshape(-1, 2))

    def outcome(params, bids):
        shares = jax.nn.sigmoid(mlp(params, 4 * bids - 2))
        return shares[:, :2], shares[:, 2] * jnp.sum(shares[:, :2] * bids, -1)

    def terms(params, worth):
        (won, paid), (won_falsely, paid_falsely) = outcome(params, worth), outcome(params, false_bids)
        best_lie = (worth @ won_falsely.T - paid_falsely[None]).max(-1)
        regret = jax.nn.relu(best_lie - (jnp.sum(worth * won, -1) - paid))
        return -paid.mean(), {"regret": regret.mean()}

    return Job(
        init=lambda key: layers(key, (2, 16, 3)),
        terms=terms,
        draw=lambda key, params, step: jax.random.uniform(key, (32, 2)),
        bounds={"regret": ("at_most", np.float32(0.005))},
        optimizer=decaying_adam(0.02, 2500),
        steps=2500,
        repeats=1,
        evaluate=on_all(terms, jax.random.uniform(jax.random.key(1), (20_000, 2))),
        usual="ascent",
    )


def unfolding():
    """40 points of a rolled-up strip are spread as widely as possible. None of 96 pairs of neighbours may move apart.

    Each value is a pair's squared distance, as a share of what it was on the roll. Without them, the loss has no floor.

    References:
        Weinberger and Saul, Unsupervised learning of image manifolds by semidefinite programming, 2006.
    """
    angle, height = np.repeat(np.linspace(2, 8, 20), 2), np.tile([0.0, 0.5], 20)
    roll = np.stack([angle * np.cos(angle) / 4, angle * np.sin(angle) / 4, height], -1)
    first, second = np.array([(i, j) for j in range(40) for i in range(j) if j // 2 - i // 2 <= 1]).T
    differences = np.eye(40)[first] - np.eye(40)[second]
    differences = jnp.asarray(differences / np.linalg.norm(differences @ roll, axis=1, keepdims=True))

    def terms(points, batch):
        return -points.var(0).sum(), {"stretch": jnp.sum((differences @ points) ** 2, -1)}

    return Job(
        init=lambda key: 0.5 * jnp.asarray(roll) + 0.01 * jax.random.normal(key, roll.shape),
        terms=terms,
        draw=lambda key, params, step: None,
        bounds={"stretch": ("at_most", np.ones(len(first), np.float32))},
        optimizer=optax.sgd(optax.cosine_decay_schedule(0.01, 3000), momentum=0.9),
        steps=3000,
        repeats=1,
        evaluate=on_all(terms, None),
        usual="nuPI",
    )


def charge_transfer():
    """The least mean-field energy of 4 electrons on a chain of 10 sites, with exactly 1.5 on its donor half.

    The ground state has 2.8 there.

    References:
        Wu and Van Voorhis, Direct optimization method to study constrained systems within density-functional
        theory, 2005.
    """
    sites, electrons = 10, 4
    donor = np.arange(sites) < sites // 2
    hopping = np.diag(np.where(np.arange(sites - 1) == sites // 2 - 1, 0.5, 1.0), 1)
    hamiltonian = np.diag(np.where(donor, -0.8, 0.8)) - hopping - hopping.T
    free_orbitals = jnp.asarray(np.linalg.eigh(hamiltonian)[1][:, :electrons])

    def terms(orbitals, batch):
        density = orbitals @ jnp.linalg.solve(orbitals.T @ orbitals, orbitals.T)
        charges = jnp.diag(density)
        energy = jnp.sum(density * jnp.asarray(hamiltonian)) + jnp.sum(charges**2) / 2
        return energy, {"charge": charges[: sites // 2].sum()}

    return Job(
        init=lambda key: free_orbitals + 0.05 * jax.random.normal(key, free_orbitals.shape),
        terms=terms,
        draw=lambda key, params, step: None,
        bounds={"charge": ("equal_to", np.float32(1.5))},
        optimizer=optax.sgd(0.05),
        steps=500,
        repeats=1,
        evaluate=on_all(terms, None),
        usual="nuPI",
    )


def budget_pacing():
    """A bidder learns online in second-price auctions, and may spend 0.2 a step. Traffic rises and falls twice.

    The loss is minus the bidder's surplus. The final scores are taken at the last step's traffic.

    References:
        Balseiro and Gur, Learning in repeated auctions with budgets: regret minimization and equilibrium, 2019.
    """
    steps, appeal, rivalry = 4000, jnp.array([0.5, 0.3, 0.0]), jnp.array([0.2, 0.0, 0.3])

    def sample(key, size, step):
        return jax.random.normal(key, (size, 4)), 1 + 0.4 * jnp.sin(4 * np.pi * step / steps)

    def terms(params, batch):
        noise, traffic = batch
        features = noise[:, :3]
        log_price = features @ rivalry + 0.4 * noise[:, 3]
        wins = traffic * jax.nn.sigmoid((features @ params["weights"] + params["level"] - log_price) / 0.2)
        price, worth = jnp.exp(log_price), 1.5 * jnp.exp(features @ appeal)
        return jnp.mean(wins * (price - worth)), {"spend": jnp.mean(wins * price)}

    return Job(
        init=lambda key: {"weights": 0.1 * jax.random.normal(key, (3,)), "level": jnp.full((), -1.5)},
        terms=terms,
        draw=lambda key, params, step: sample(key, 64, step),
        bounds={"spend": ("at_most", np.float32(0.2))},
        optimizer=optax.sgd(0.02),
        steps=steps,
        repeats=1,
        evaluate=on_all(terms, sample(jax.random.key(1), 50_000, steps)),
        usual="ascent",
        path_counts=True,
    )


def diverse_policies():
    """Three copies of a good policy in an MDP are pushed to visit different states. Each keeps 90% of the best return.

    Occupancies and returns are exact. The loss is minus the mean distance to the nearest other policy's occupancy.

    References:
        Zahavy et al., Discovering policies with DOMiNO: diversity optimization maintaining near optimality, 2023.
    """
    policies, states, actions, discount, random = 3, 12, 4, 0.9, np.random.default_rng(0)
    moves, reward = random.dirichlet(np.full(states, 0.1), (states, actions)), random.uniform(size=states) ** 3
    worth = np.zeros((states, actions))
    for _ in range(200):
        worth = reward[:, None] + discount * moves @ worth.max(1)
    best_return = (1 - discount) * worth.max(1).mean()
    good_logits = jnp.asarray(4.0 * np.eye(actions)[worth.argmax(1)])

    def terms(logits, batch):
        flow = jnp.einsum("psa,sat->pts", jax.nn.softmax(logits), jnp.asarray(moves))
        entering = jnp.full((policies, states, 1), (1 - discount) / states)
        occupancy = jnp.linalg.solve(jnp.eye(states)[None] - discount * flow, entering)[..., 0]
        squares = jnp.sum((occupancy[:, None] - occupancy[None]) ** 2, -1) + 10 * jnp.eye(policies)
        return -jnp.sqrt(squares.min(1)).mean(), {"returns": occupancy @ jnp.asarray(reward / best_return)}

    return Job(
        init=lambda key: good_logits[None] + 0.3 * jax.random.normal(key, (policies, states, actions)),
        terms=terms,
        draw=lambda key, params, step: None,
        bounds={"returns": ("at_least", np.full(policies, 0.9, np.float32))},
        optimizer=optax.adam(0.03),
        steps=800,
        repeats=1,
        evaluate=on_all(terms, None),
        usual="PID",
        scale=0.1,  # The share of the return that may be given up.
        path_counts=True,
    )


def prediction_intervals():
    """The narrowest intervals that cover 90% of a noisy curve's targets. A hinge stands in for the count of misses.

    References:
        Bai, Mei, Wang, Zhou and Xiong, Efficient and differentiable conformal prediction with general function
        classes, 2022.
    """

    def sample(key, size):
        x, noise = jax.random.normal(key, (2, size))
        return x, 2 * jnp.sin(2 * x) + (0.1 + 0.4 * jnp.abs(x)) * noise

    def terms(params, batch):
        x, y = batch
        centre, raw_radius = mlp(params, x[:, None]).T
        radius = jax.nn.softplus(raw_radius - 2)
        outside = jnp.abs(y - centre) - radius
        covered = alx.Measurement(jnp.where(outside <= 0, 1.0, 0.0).mean(), surrogate=-jax.nn.relu(outside).mean())
        return 2 * radius.mean(), {"coverage": covered}

    return Job(
        init=lambda key: layers(key, (1, 24, 2)),
        terms=terms,
        draw=lambda key, params, step: sample(key, 64),
        bounds={"coverage": ("at_least", np.float32(0.9))},
        optimizer=optax.adam(optax.piecewise_constant_schedule(0.01, {2000: 0.2, 2600: 0.2})),
        steps=3000,
        repeats=1,
        evaluate=on_all(terms, sample(jax.random.key(1), 50_000)),
        usual="ascent",
        scale=0.1,  # The share of targets that may be missed.
    )


def robust_pricing():
    """The lowest price of an Asian call, over models of volatility that match the market's prices of 5 plain calls.

    A network gives the volatility in each of three periods. Prices are means over simulated paths, and the
    market's are those of a constant volatility of 1. The lowest price is 0.133, when all the movement comes last.

    References:
        Gierjatowicz, Sabate-Vidales, Šiška, Szpruch and Žurič, Robust pricing and hedging via neural SDEs, 2020.
    """
    periods, strikes = 3, jnp.linspace(-1, 1, 5)
    normal = jax.scipy.stats.norm
    market = normal.pdf(strikes) - strikes * normal.sf(strikes)

    def terms(params, shocks):
        spot, average = jnp.zeros(shocks.shape[1]), 0.0
        for period, shock in enumerate(shocks):
            state = jnp.stack([spot, jnp.full_like(spot, period - 1)], -1)
            spot += 2 * jax.nn.sigmoid(mlp(params, state)[:, 0] - 1) * shock / periods**0.5
            average += spot / periods
        return jax.nn.relu(average).mean(), {"calls": jax.nn.relu(spot[:, None] - strikes[None]).mean(0)}

    return Job(
        init=lambda key: layers(key, (2, 8, 1), last=0.1),
        terms=terms,
        draw=lambda key, params, step: jax.random.normal(key, (periods, 128)),
        bounds={"calls": ("equal_to", np.asarray(market))},
        optimizer=optax.adam(optax.exponential_decay(0.02, 1200, 0.03)),
        steps=1200,
        repeats=1,
        evaluate=on_all(terms, jax.random.normal(jax.random.key(1), (periods, 100_000))),
        usual="nuPI",
        scale=0.4,  # The price of the call at the money.
    )


JOBS = {
    "radio": power_control,
    "auction": truthful_auction,
    "unfolding": unfolding,
    "charge": charge_transfer,
    "pacing": budget_pacing,
    "diversity": diverse_policies,
    "intervals": prediction_intervals,
    "pricing": robust_pricing,
}
