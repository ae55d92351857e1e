"""Small constrained problems, most of them on real data, with optima that SciPy certifies."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import optimize
from sklearn import datasets

from examples import adult_data


class Problem(NamedTuple):
    start: np.ndarray
    evaluate: Callable  # (x, *data) -> (loss, {name: value})
    bounds: dict  # name -> (name of the alx function, bound)
    data: tuple = ()
    batch: int | None = None  # Rows drawn at each step; None for an exact problem.


class Optimum(NamedTuple):
    loss: float
    multipliers: dict | None  # None if they are not unique.
    largest_multiplier: float
    curvature: float  # Of the Lagrangian, which sets a stable rate for SGD.


def features(x, components=None):
    """Standardised columns, or their leading principal components, and a column of ones."""
    x = (x - x.mean(0)) / np.maximum(x.std(0), 1e-9)
    if components:
        x = np.linalg.svd(x, full_matrices=False)[0][:, :components] * len(x) ** 0.5
    return np.hstack([x, np.ones((len(x), 1))])


def diabetes():
    x, y = datasets.load_diabetes(return_X_y=True)
    return features(x), (y - y.mean()) / y.std()


def cancer():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return features(x, 8), 1.0 - y


def digits(classes, rows=None):
    x, y = datasets.load_digits(return_X_y=True)
    keep = np.flatnonzero(np.isin(y, classes))[:rows]
    return features(x[keep], 12), y[keep]


def adult():
    train, _ = adult_data.load()
    return features(train.features.astype(float), 16), train.label * 1.0, train.male * 1.0


def squared_error(w, x, y):
    return jnp.mean((x @ w - y) ** 2)


def mean_of(values, members):
    return jnp.sum(values * members, 0) / jnp.sum(members, 0)


def ridge(bound, start=0.0, batch=None):
    def evaluate(w, x, y):
        return squared_error(w, x, y), {"norm": w @ w}

    return Problem(np.full(11, start), evaluate, {"norm": ("at_most", bound)}, diabetes(), batch)


def least_norm(bound, weight):
    def evaluate(w, x, y):
        return weight * (w @ w), {"error": squared_error(w, x, y)}

    return Problem(np.zeros(11), evaluate, {"error": ("at_most", bound)}, diabetes())


def neyman_pearson(data, bound, batch=None):
    def evaluate(w, x, y):
        losses = optax.sigmoid_binary_cross_entropy(x @ w, y)
        return mean_of(losses, 1 - y) + 0.01 * (w @ w), {"missed": mean_of(losses, y)}

    return Problem(np.zeros(data[0].shape[1]), evaluate, {"missed": ("at_most", bound)}, data[:2], batch)


def parity():
    def evaluate(w, x, y, male):
        rate = jax.nn.sigmoid(x @ w)
        gap = mean_of(rate, male) - mean_of(rate, 1 - male)
        return optax.sigmoid_binary_cross_entropy(x @ w, y).mean(), {"gap": gap}

    return Problem(np.zeros(17), evaluate, {"gap": ("at_most", 0.1)}, adult(), 512)


def quota():
    def evaluate(w, x, y, male):
        return optax.sigmoid_binary_cross_entropy(x @ w, y).mean(), {"rate": jax.nn.sigmoid(x @ w).mean()}

    return Problem(np.zeros(17), evaluate, {"rate": ("equal_to", 0.4)}, adult(), 256)


def die():
    def evaluate(logits):
        p = jax.nn.softmax(logits)
        return p @ jax.nn.log_softmax(logits), {"mean": p @ jnp.arange(1.0, 7.0)}

    return Problem(np.zeros(6), evaluate, {"mean": ("equal_to", 4.5)})


def class_losses(batch=None):
    x, y = digits(range(10), 400)

    def evaluate(w, x, labels):
        losses = optax.softmax_cross_entropy(x @ w.reshape(13, 10), labels)
        return 0.01 * (w @ w), {"losses": mean_of(losses[:, None], labels)}

    return Problem(np.zeros(130), evaluate, {"losses": ("at_most", np.full(10, 0.5))}, (x, np.eye(10)[y]), batch)


def hard_margin():
    x, y = digits([0, 6])

    def evaluate(w, x, sign):
        return w @ w / 2, {"margins": sign * (x @ w)}

    return Problem(np.zeros(13), evaluate, {"margins": ("at_least", np.ones(len(y)))}, (x, np.sign(y - 3.0)))


def portfolio():
    """A linear loss, with the correlations of the wine data standing in for those of 13 assets."""
    covariance = np.corrcoef(datasets.load_wine().data.T)

    def evaluate(w):
        return -jnp.linspace(0.5, 1.5, 13) @ w, {"risk": w @ covariance @ w, "budget": w.sum()}

    return Problem(np.zeros(13), evaluate, {"risk": ("at_most", 0.5), "budget": ("equal_to", 1.0)})


def principal_axis():
    covariance = np.corrcoef(datasets.load_wine().data.T)

    def evaluate(w):
        return -w @ covariance @ w, {"norm": w @ w}

    return Problem(np.full(13, 0.1), evaluate, {"norm": ("equal_to", 1.0)})


def transport():
    """Entropic transport from 10 irises to 10 others; the softmax holds the rows' sums."""
    flowers = features(datasets.load_iris().data)
    cost = np.linalg.norm(flowers[0:100:10, None] - flowers[55:150:10], axis=-1)

    def evaluate(logits):
        log_plan = jax.nn.log_softmax(logits.reshape(10, 10))
        plan = jnp.exp(log_plan)
        return jnp.sum(plan * (cost + 2 * log_plan)) / 10, {"columns": plan.sum(0)[1:]}

    return Problem(np.zeros(100), evaluate, {"columns": ("equal_to", np.ones(9))})


def clipped_image():
    """Smooth four digit images while no pixel rises above a ceiling: 256 constraints."""
    image = datasets.load_digits().data[:4].ravel() / 16

    def evaluate(x):
        return jnp.mean((x - image) ** 2) + jnp.mean(jnp.diff(x) ** 2), {"pixels": x}

    return Problem(np.zeros(256), evaluate, {"pixels": ("at_most", np.full(256, 0.4))})


PROBLEMS = {
    "ridge": lambda: ridge(0.1),
    "ridge, never binds": lambda: ridge(5.0),
    "ridge, far start": lambda: ridge(0.1, start=3.0),
    "ridge, noisy loss": lambda: ridge(0.1, batch=64),
    "least norm, small multiplier": lambda: least_norm(0.6, 0.02),
    "least norm, large multiplier": lambda: least_norm(0.52, 60.0),
    "Neyman-Pearson, cancer": lambda: neyman_pearson(cancer(), 0.05),
    "Neyman-Pearson, Adult": lambda: neyman_pearson(adult(), 0.3, 512),
    "parity, Adult": parity,
    "quota, Adult": quota,
    "Jaynes's die": die,
    "class losses": class_losses,
    "class losses, noisy": lambda: class_losses(200),
    "hard margin": hard_margin,
    "portfolio": portfolio,
    "principal axis": principal_axis,
    "transport": transport,
    "clipped image": clipped_image,
}


def violations(problem, values):
    """Each constraint's signed violation."""
    return {
        name: (bound - values[name] if kind == "at_least" else values[name] - bound)
        for name, (kind, bound) in problem.bounds.items()
    }


def certify(problem):
    """Solve with SLSQP in float64, and check the KKT conditions at its answer."""
    with jax.enable_x64(True):
        names = list(problem.bounds)
        sizes = [np.size(problem.bounds[name][1]) for name in names]
        equal = np.repeat([problem.bounds[name][0] == "equal_to" for name in names], sizes)

        def stacked(x):
            loss, values = problem.evaluate(x, *problem.data)
            return jnp.hstack([loss, *(violations(problem, values)[name] for name in names)])

        value, jacobian = jax.jit(stacked), jax.jit(jax.jacrev(stacked))
        constraints = [
            {
                "type": kind,
                "fun": lambda x, r=r: -np.array(value(x))[r],
                "jac": lambda x, r=r: -np.array(jacobian(x))[r],
            }
            for kind, r in (("eq", 1 + np.flatnonzero(equal)), ("ineq", 1 + np.flatnonzero(~equal)))
            if len(r)
        ]
        x = optimize.minimize(
            lambda x: float(value(x)[0]),
            problem.start + 0.01,
            jac=lambda x: np.array(jacobian(x))[0],
            constraints=constraints,
            method="SLSQP",
            options={"maxiter": 2000, "ftol": 1e-14},
        ).x
        (loss, *v), (gradient, *normals) = np.array(value(x)), np.array(jacobian(x))
        v, normals = np.array(v), np.array(normals)
        active = equal | (v > -1e-6)
        multipliers = np.zeros(len(v))
        if active.any():
            limits = (np.where(equal[active], -np.inf, 0), np.inf)
            multipliers[active] = optimize.lsq_linear(normals[active].T, -gradient, limits, method="bvls").x
        assert np.where(equal, abs(v), v).max() < 1e-6, "SLSQP's answer is infeasible"
        assert np.linalg.norm(gradient + multipliers @ normals) < 1e-4 * (1 + np.linalg.norm(gradient)), "not KKT"
        hessian = jax.jit(jax.hessian(lambda x: stacked(x) @ np.append(1, multipliers)))
        curvature = max(abs(np.linalg.eigvalsh(hessian(point))).max() for point in (x, problem.start))
    unique = not active.any() or np.linalg.matrix_rank(normals[active]) == active.sum()
    parts = dict(zip(names, np.split(multipliers, np.cumsum(sizes)[:-1]), strict=True))
    return Optimum(float(loss), parts if unique else None, float(abs(multipliers).max()), float(curvature))


def robust_ball():
    def evaluate(w, x, y):
        return optax.huber_loss(x @ w, y).mean(), {"l4": jnp.sum(w**4)}

    return Problem(np.zeros(11), evaluate, {"l4": ("at_most", 0.002)}, diabetes())


def confident_classifier(batch=None):
    x, y = datasets.load_wine(return_X_y=True)

    def evaluate(w, x, labels):
        logits = x @ w.reshape(14, 3)
        entropy = -jnp.sum(jax.nn.softmax(logits) * jax.nn.log_softmax(logits), 1).mean()
        return optax.softmax_cross_entropy(logits, labels).mean() + 0.005 * (w @ w), {"entropy": entropy}

    return Problem(np.zeros(42), evaluate, {"entropy": ("at_least", 0.6)}, (features(x), np.eye(3)[y]), batch)


def class_shares(batch=None):
    x, y = digits(range(5), 300)

    def evaluate(w, x, labels):
        logits = x @ w.reshape(13, 5)
        loss = optax.softmax_cross_entropy(logits, labels).mean() + 0.02 * (w @ w)
        return loss, {"shares": jax.nn.softmax(logits).mean(0)[:4]}

    shares = np.array([0.3, 0.25, 0.2, 0.15])
    return Problem(np.zeros(65), evaluate, {"shares": ("equal_to", shares)}, (x, np.eye(5)[y]), batch)


def enclosing_ball():
    """The smallest ball around 150 irises: a linear loss, and one constraint per flower."""
    flowers = features(datasets.load_iris().data)[:, :4]

    def evaluate(z):
        return z[4], {"distances": 1 + jnp.sum((flowers - z[None, :4]) ** 2, 1) / 10 - z[4]}

    return Problem(np.zeros(5), evaluate, {"distances": ("at_most", np.ones(150))})


def water_filling():
    gains = np.linalg.svd(features(datasets.load_wine().data))[1][:10] / 10

    def evaluate(z):
        return -jnp.sum(jnp.log(1 + gains * jax.nn.softplus(z))), {"power": jax.nn.softplus(z).sum()}

    return Problem(np.zeros(10), evaluate, {"power": ("at_most", 20.0)})


def group_errors(batch=None):
    def evaluate(w, x, y):
        errors = (x @ w - y) ** 2
        older = jnp.stack([x[:, 0] > 0, x[:, 0] <= 0], 1)
        return jnp.sum(jnp.sqrt(w**2 + 0.01)), {"errors": mean_of(errors[:, None], older)}

    return Problem(np.zeros(11), evaluate, {"errors": ("at_most", np.full(2, 0.6))}, diabetes(), batch)


# Written after the rule of `auto` was fixed, and not used to change it.
HELD_OUT = {
    "Huber in an l4 ball": robust_ball,
    "entropy floor": confident_classifier,
    "entropy floor, noisy": lambda: confident_classifier(64),
    "class shares": class_shares,
    "class shares, noisy": lambda: class_shares(128),
    "enclosing ball": enclosing_ball,
    "water filling": water_filling,
    "group errors": group_errors,
    "group errors, noisy": lambda: group_errors(256),
}
