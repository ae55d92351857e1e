"""Training under constraints with JAX and Optax."""

from alx import methods
from alx.multipliers.bounds import at_least, at_most, between, equal_to, init
from alx.multipliers.measurement import Measurement
from alx.multipliers.observation import observe
from alx.multipliers.penalties import penalty
from alx.multipliers.state import DualState
from alx.multipliers.wrapper import ConstrainedState, constrained
