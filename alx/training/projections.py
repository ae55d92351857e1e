"""How `finish` keeps the constraints of `projected`: it measures only models that have been projected onto them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from alx import _models
from alx._arrays import PyTree, is_inexact, nodes, norm, ratio
from alx.projection.layer import project
from alx.projection.problem import Mask, given_constraints, movable_of_kind, problem_at
from alx.projection.transformations import Definition, ProjectionState, state_at

FARTHEST = 100  # A model that is this many times as long as its projection has run away, and is not measured.


class Projections(NamedTuple):
    """The projections in an optimizer's state. Calling this calls `terms` on the nearest model that meets them."""

    definitions: tuple[Definition, ...]
    movers: tuple[Definition, ...]  # Those that read a leaf that `finish` may move, with its mask in place of theirs.
    terms: Callable[..., PyTree]

    def __call__(self, model: PyTree, *batch: PyTree) -> PyTree:
        return self.terms(self.nearest(model), *batch)

    def nearest(self, model: PyTree) -> PyTree:
        for definition in self.movers:
            params, state, merge = _models.split(model)
            own, options = _arguments(definition, params)
            leaves = dict(jax.tree.leaves_with_path(params) + jax.tree.leaves_with_path(_projected(own, options)))
            model = merge(jax.tree.unflatten(jax.tree.structure(params), leaves.values()), state)
        return model

    def states(self, model: PyTree) -> list[ProjectionState]:
        """For the report, each projection's state at `model`."""
        given = (_arguments(definition, _models.split(model)[0]) for definition in self.definitions)
        return [state_at(own, **options) for own, options in given]

    def hold_at(self, model: PyTree) -> bool:
        return not any(state.unmet or state.skipped for state in self.states(model))


def projections_of(opt_state: PyTree, terms: Any, model: PyTree, mask: Mask) -> tuple[Projections, Mask]:
    """The projections in `opt_state`, and the mask of the leaves that neither `mask` nor any of them freezes."""
    params, states = _models.split(model)[0], [state for _, state in nodes(opt_state, ProjectionState)]
    definitions = [s.definition for s in states if s.is_defined and s.definition and s.definition.movable]
    if len(definitions) < len(states):
        raise ValueError(
            "finish cannot call the constraint of projected, as that needs constraint_args or is not the "
            "function that made this state. Pass the dual states alone, and apply alx.project to the "
            "parameters, both inside terms and to what finish returns."
        )
    frozen = {path for one in definitions for path, may_move in jax.tree.leaves_with_path(one.mask) if not may_move}
    flags = zip(jax.tree.leaves_with_path(params), movable_of_kind(mask, params, jnp.floating), strict=True)
    free = jax.tree.unflatten(jax.tree.structure(params), [flag and path not in frozen for (path, _), flag in flags])
    movers = []
    for one in definitions:
        movable = tuple(jax.tree.leaves(_arguments(one, free)[0]))
        constraints = given_constraints(equality=one.equality, inequality=one.inequality)
        read = problem_at(_arguments(one, params)[0], list(one.movable), constraints, (), None).positions
        if any(movable[i] for i in read):
            movers.append(replace(one, movable=movable))
    return Projections(tuple(definitions), tuple(movers), terms), free


def _projected(params: PyTree, options: dict) -> PyTree:
    """`project`, or NaN from so far outside that its result cannot be trusted. The search rejects NaN."""
    point = project(params, **options)[0]
    is_far = ratio(norm(params), norm(point)) > FARTHEST
    return jax.tree.map(lambda x: jnp.where(is_far, jnp.nan, x) if is_inexact(x) else x, point)


def _arguments(definition: Definition, params: PyTree) -> tuple[PyTree, dict]:
    """The leaves that the projection sees, which under `optax.partition` are not all, and its keyword arguments."""
    leaves, mask = dict(jax.tree.leaves_with_path(params)), definition.mask
    options = {"equality": definition.equality, "inequality": definition.inequality, "mask": mask}
    return jax.tree.map_with_path(lambda path, _: leaves[path], mask), options
