"""One step of an MLP on Adult under a parity constraint, in Cooper on PyTorch and in alx.

Each is timed against the unconstrained step of its own framework, as eager PyTorch and jitted JAX differ anyway.
Run from the repository's root, with the `cooper` extra: python -m benchmarks.adult_in_cooper
"""

import cooper
import flax.linen as nn
import jax
import numpy as np
import optax
import torch

import alx
from benchmarks import timing
from examples import adult_data

BOUND, ROWS, WIDTH = 0.02, 256, 64


def in_jax(batch, method=None, constrained=True):
    model, tx = nn.Sequential([nn.Dense(WIDTH), nn.relu, nn.Dense(1)]), optax.adam(1e-3)

    def terms(params, batch):
        features, label, male = batch
        logits = model.apply(params, features)[:, 0]
        return optax.sigmoid_binary_cross_entropy(logits, label).mean(), alx.rates.demographic_parity(logits, male)

    def step(state, batch):
        params, opt_state, dual = state
        if constrained:
            _, grads, dual = alx.value_and_grad(terms)(params, dual, batch)
        else:
            grads = jax.grad(lambda params: terms(params, batch)[0])(params)
        updates, opt_state = tx.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, dual

    params = model.init(jax.random.key(0), batch[0])
    dual = alx.between(-BOUND, BOUND, method=method) if constrained else None
    return timing.Case(step, (params, tx.init(params), dual), batch)


class Parity(cooper.ConstrainedMinimizationProblem):
    def __init__(self):
        super().__init__()
        self.gap = cooper.Constraint(
            constraint_type=cooper.ConstraintType.INEQUALITY,
            formulation_type=cooper.formulations.Lagrangian,
            multiplier=cooper.multipliers.DenseMultiplier(num_constraints=2),
        )

    def compute_cmp_state(self, model, features, label, male):
        logits = model(features)[:, 0]
        weights = male / male.sum() - (1 - male) / (1 - male).sum()
        soft, hard = torch.sigmoid(logits) @ weights, (logits > 0).float() @ weights
        state = cooper.ConstraintState(
            violation=torch.stack([-soft, soft]) - BOUND, strict_violation=torch.stack([-hard, hard]) - BOUND
        )
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, label)
        return cooper.CMPState(loss=loss, observed_constraints={self.gap: state})


class InTorch:
    def __init__(self, batch):
        torch.set_num_threads(1)
        self.features, self.label, self.male = (torch.tensor(column, dtype=torch.float32) for column in batch)
        layers = torch.nn.Linear(self.features.shape[1], WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, 1)
        self.model = torch.nn.Sequential(*layers)
        self.adam = torch.optim.Adam(self.model.parameters(), 1e-3)

    def run(self, steps):
        for _ in range(steps):
            self.adam.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(self.model(self.features)[:, 0], self.label).backward()
            self.adam.step()


class InCooper(InTorch):
    def __init__(self, batch):
        super().__init__(batch)
        problem = Parity()
        ascent = torch.optim.SGD(problem.dual_parameters(), 0.01, maximize=True)
        self.optimizer = cooper.optim.SimultaneousOptimizer(problem, self.adam, ascent)

    def run(self, steps):
        inputs = {"model": self.model, "features": self.features, "label": self.label, "male": self.male}
        for _ in range(steps):
            self.optimizer.roll(compute_cmp_state_kwargs=inputs)


def compare():
    data, _ = adult_data.load()
    batch = data.features[:ROWS], data.label[:ROWS].astype(np.float32), data.male[:ROWS]
    cases = {
        "PyTorch": InTorch(batch),
        "Cooper": InCooper(batch),
        "JAX": in_jax(batch, constrained=False),
        "alx, the same rule": in_jax(batch, alx.methods.lagrangian(optax.sgd(0.01))),
        "alx, auto": in_jax(batch),
    }
    pairs = [("Cooper", "PyTorch"), ("alx, the same rule", "JAX"), ("alx, auto", "JAX"), ("PyTorch", "JAX")]
    timing.compare("The Adult job", cases, pairs, 50, 40)


if __name__ == "__main__":
    timing.pin_to_one_core()
    print(timing.hardware())
    compare()
