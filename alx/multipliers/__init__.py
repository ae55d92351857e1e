"""Constraints held on average, by Lagrange multipliers."""
