"""Dual rules: how a multiplier answers the violations it is shown."""

from alx.methods.ascent import lagrangian, multiplicative
from alx.methods.augmented import phr
from alx.methods.auto import auto
from alx.methods.classic import rectified
from alx.methods.control import nu_pi, pid
from alx.methods.learned import network
from alx.methods.protocol import Feedback, Method, Reading, Samples

__all__ = [
    "Feedback",
    "Method",
    "Reading",
    "Samples",
    "auto",
    "lagrangian",
    "multiplicative",
    "network",
    "nu_pi",
    "phr",
    "pid",
    "rectified",
]
