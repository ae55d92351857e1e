"""Dual methods: the rules that update a multiplier from the violations that were observed."""

from alx.methods.ascent import lagrangian, multiplicative
from alx.methods.augmented import phr, rectified
from alx.methods.auto import auto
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
