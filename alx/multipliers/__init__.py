"""Lagrange multipliers: the dual state, the penalty that it adds to the loss, and its update.

Throughout, g is the constrained value, v is its signed violation (positive means broken), and λ is the multiplier.
One training step passes through these files in order:

1. `constraints.py` builds a `DualState` (`state.py`) from a bound and a method, which is the rule that updates λ.
2. `penalty.py` turns g into v, and asks the method for the term to add to the loss.
3. `update.py` adds v to the open window (`window.py`) and to the record for the report (`history.py`). When the
   window closes, it gives the method the window's mean, and stores the λ that the method returns.

`gradients.py` does steps 2 and 3 around `jax.vjp`. `indexed.py` lets both touch only a batch's rows of a large state.
`sides.py` has the arithmetic of bounds, in which `between` counts as two one-sided constraints.
"""
