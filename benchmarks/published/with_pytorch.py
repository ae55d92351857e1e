"""Cooper and humancompatible-train on a `Problem`, tuned on the training set.

Each gets what helps it here. The constraints have a batch of their own, with as many rows from a small group as from a
large one. The multipliers see the rates of the hard predictions, and the gradient is that of the sigmoid. The model is
measured on all the training rows every 25 steps, and any of those checkpoints, from any run, may be chosen for a bound.
"""

import functools
import itertools
import time

import cooper
import numpy as np
import torch
from humancompatible.train import dual_optim

from benchmarks.published.adult_problem import BATCH, BOUNDS, RATE, STEPS, best, load, shortfall

CHECK_EVERY = 25
# Noise takes the gap past the bound that a run aims at, so the aims lie inside the bounds by several margins.
FIRST_AIM, AIMS = 0.015, (0.003, 0.009, 0.019, 0.035, 0.048)


class Fairness(cooper.ConstrainedMinimizationProblem):
    def __init__(self, size):
        super().__init__()
        self.gaps = cooper.Constraint(
            constraint_type=cooper.ConstraintType.INEQUALITY,
            formulation_type=cooper.formulations.Lagrangian,
            multiplier=cooper.multipliers.DenseMultiplier(num_constraints=size),
        )

    def compute_cmp_state(self, loss, soft, hard):
        state = cooper.ConstraintState(violation=soft, strict_violation=hard)
        return cooper.CMPState(loss=loss, observed_constraints={self.gaps: state})


def in_cooper(adam, size, lr, kp):
    """Cooper's νPI, which with kp = 0 is gradient ascent."""
    problem = Fairness(size)
    if kp:
        ascent = cooper.optim.nuPI(problem.dual_parameters(), lr, Kp=kp, ema_nu=0.9, maximize=True)
    else:
        ascent = torch.optim.SGD(problem.dual_parameters(), lr, maximize=True)
    optimizer = cooper.optim.SimultaneousOptimizer(problem, adam, ascent)
    return lambda **terms: optimizer.roll(compute_cmp_state_kwargs=terms)


def with_duals(adam, duals):
    def step(loss, soft, hard):
        adam.zero_grad()
        duals.forward_update(loss, hard + soft - soft.detach()).backward()
        adam.step()

    return step


def in_alm(adam, size, lr, penalty):
    return with_duals(adam, dual_optim.ALM(size, lr, penalty=penalty, is_ineq=True))


def in_pbm(adam, size, gamma, init_duals):
    epoch = len(load()[0].label) // BATCH
    return with_duals(adam, dual_optim.PBM(size, gamma=gamma, init_duals=init_duals, epoch_length=epoch))


def train(problem, method, setting, aim):
    """The best checkpoint of one run for each bound. Measuring them is not timed."""
    torch.set_num_threads(1)
    training, rng, start = load()[0], np.random.default_rng(0), time.process_time()
    features, label = torch.from_numpy(training.features), torch.from_numpy(training.label).float()
    cells = problem.cells(training)
    sizes = np.bincount(cells)
    balanced = [rng.choice(np.flatnonzero(cells == i), (STEPS, BATCH // len(sizes))) for i in range(len(sizes))]
    batches = torch.from_numpy(np.hstack([rng.integers(len(label), size=(STEPS, BATCH)), *balanced]))
    shares = torch.from_numpy(sizes.reshape(-1, problem.count)).float()
    shares /= shares.sum(1, keepdim=True)

    def violations(chances):
        rates = chances.reshape(*shares.shape, -1).mean(2)
        gaps = (rates - (shares * rates).sum(1, keepdim=True)).flatten()
        return torch.cat([gaps, -gaps]) - aim

    model = torch.nn.Linear(features.shape[1], 1)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    adam = torch.optim.Adam(model.parameters(), RATE, fused=True)
    step, saved = method(adam, 2 * len(sizes), **setting), []
    for number, rows in enumerate(batches, 1):
        adam.param_groups[0]["lr"] = RATE * (1 + np.cos(np.pi * (number - 1) / STEPS)) / 2
        for_loss, for_rates = model(features.index_select(0, rows))[:, 0].tensor_split([BATCH])
        loss = torch.nn.functional.binary_cross_entropy_with_logits(for_loss, label[rows[:BATCH]])
        step(loss=loss, soft=violations(for_rates.sigmoid()), hard=violations((for_rates > 0).float()))
        if number % CHECK_EVERY == 0:
            saved.append((model.weight[0].detach().numpy().copy(), model.bias.item(), time.process_time() - start))
    name = ", ".join(f"{key}={value:g}" for key, value in (setting | {"aim": aim}).items())
    found = [problem.candidate(lambda d, w=w, b=b: d.features @ w + b > 0, seconds, name) for w, b, seconds in saved]
    return [best(found, bound) for bound in BOUNDS]


def tuned(method, grid, problem):
    """Run the whole grid at one aim, and the setting that does best for the middle bound at the other aims."""
    settings = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    runs = [train(problem, method, setting, FIRST_AIM) for setting in settings]
    chosen = min(range(len(runs)), key=lambda i: shortfall(best(runs[i], BOUNDS[1]), BOUNDS[1]))
    runs += [train(problem, method, settings[chosen], aim) for aim in AIMS]
    return [candidate for run in runs for candidate in run]


with_cooper = functools.partial(tuned, in_cooper, {"lr": (0.003, 0.02, 0.1), "kp": (0, 10)})
with_alm = functools.partial(tuned, in_alm, {"lr": (0.003, 0.02, 0.1), "penalty": (0.1, 1)})
with_pbm = functools.partial(tuned, in_pbm, {"gamma": (0.1, 0.9, 0.99), "init_duals": (0.003, 0.1)})
