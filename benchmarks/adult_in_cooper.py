"""One step of the Adult example, in Cooper on PyTorch and in alx: the same model, batch and constraint."""

import cooper
import jax
import optax
import torch

import alx
from benchmarks.timing import Case
from examples import adult, adult_data

BATCH = adult_data.Data(*(column[: adult.BATCH] for column in adult_data.load()[0]))


def in_alx():
    def step(state, batch):
        params, opt_state, duals = state

        def objective(params):
            loss, values = adult.terms(params, batch)
            penalty, violations = alx.penalty(duals, values)
            return loss + penalty, (loss, violations)

        grads, (loss, violations) = jax.grad(objective, has_aux=True)(params)
        updates, opt_state = adult.tx.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, alx.observe(duals, violations, loss=loss)[0]

    params = adult.model.init(jax.random.key(0), BATCH.features)
    return Case(step, (params, adult.tx.init(params), {"gap": alx.between(-adult.BOUND, adult.BOUND)}), BATCH)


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
            violation=torch.stack([-soft, soft]) - adult.BOUND,
            strict_violation=torch.stack([-hard, hard]) - adult.BOUND,
        )
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, label)
        return cooper.CMPState(loss=loss, observed_constraints={self.gap: state})


class InCooper:
    def __init__(self):
        torch.set_num_threads(1)
        features, label, male = (torch.tensor(column, dtype=torch.float32) for column in BATCH[:3])
        model = torch.nn.Sequential(torch.nn.Linear(features.shape[1], 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
        self.inputs, problem = {"model": model, "features": features, "label": label, "male": male}, Parity()
        self.optimizer = cooper.optim.SimultaneousOptimizer(
            cmp=problem,
            primal_optimizers=torch.optim.Adam(model.parameters(), 1e-3),
            dual_optimizers=torch.optim.SGD(problem.dual_parameters(), 0.01, maximize=True),
        )

    def run(self, steps):
        for _ in range(steps):
            self.optimizer.roll(compute_cmp_state_kwargs=self.inputs)
