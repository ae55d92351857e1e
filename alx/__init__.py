"""Training under constraints with JAX and Optax."""

from alx import methods, rates
from alx._wrappers import ConstrainedState
from alx.checkpoints.serialization import migrate
from alx.diagnostics.plotting import plot
from alx.diagnostics.reporting import Report, report
from alx.diagnostics.tracking import Best, init_best, keep_best, metrics
from alx.diagnostics.verdicts import Verdict
from alx.measurement.measurement import Measurement
from alx.measurement.pooling import pool
from alx.measurement.uncertainty import interval
from alx.multipliers.constraints import at_least, at_most, between, equal_to, init
from alx.multipliers.gradients import read_gradients, value_and_grad
from alx.multipliers.penalty import penalty, pressure
from alx.multipliers.state import DualState
from alx.multipliers.update import observe
from alx.projection.layer import Outcome, project
from alx.projection.transformations import ProjectionState, project_gradient, projected
from alx.rates.means import mean
from alx.training.finish import finish
from alx.training.fit import Fit, fit
from alx.training.frontier import Frontier, frontier
from alx.wrappers.constrained import constrained

__all__ = [
    "Best",
    "ConstrainedState",
    "DualState",
    "Fit",
    "Frontier",
    "Measurement",
    "Outcome",
    "ProjectionState",
    "Report",
    "Verdict",
    "at_least",
    "at_most",
    "between",
    "constrained",
    "equal_to",
    "finish",
    "fit",
    "frontier",
    "init",
    "init_best",
    "interval",
    "keep_best",
    "mean",
    "methods",
    "metrics",
    "migrate",
    "observe",
    "penalty",
    "plot",
    "pool",
    "pressure",
    "project",
    "project_gradient",
    "projected",
    "rates",
    "read_gradients",
    "report",
    "value_and_grad",
]
