"""Constraints held at every step, by projection."""
