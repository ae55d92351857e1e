"""Kinds of job from the literature that `auto` is not run on until its design is fixed."""

JOBS = {}
