"""`constrained`: multipliers inside an Optax optimizer, with or without a line search."""
