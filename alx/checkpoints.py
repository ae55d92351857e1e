"""How a state is saved with `flax.serialization`, and how checkpoints of earlier formats open."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

from alx._numerics import exponent
from alx.methods.protocol import Method
from alx.methods.self_tuning.constants import LEAD
from alx.methods.self_tuning.rule import Auto
from alx.methods.self_tuning.signals import Row
from alx.multipliers.history import History, Summary
from alx.multipliers.sides import least_side, side_multipliers, value_of
from alx.multipliers.state import FORMAT, DualState, Rows, Shared, parts_of, with_parts
from alx.multipliers.sums import Sum
from alx.multipliers.window import Clock, Window
from alx.projection.state import ProjectionState
from alx.wrappers.searching import SearchState

T = TypeVar("T")
Saved = dict[str, Any]

# The fields of format 1's packed records, in their order.
_LEDGER_1 = (
    *("window_sum", "window_sum_low", "window_size", "window_size_low", "typical_weight", "observations", "updates"),
    *("updated_at", "misses", "last", "mean", "spread", "jitter", "streak", "swings", "peak", "least", "since_least"),
    *("past_mean", "past_size", "past_multiplier"),
)
_CLOCK_1 = ("examples", "examples_low", "steps", "skipped")
_PROJECTION_1 = (
    *("residual", "steps", "skipped", "unconverged", "binding", "unmet", "altered", "step_length", "fingerprint"),
    "inner_state",
)
_AUTO_1 = (
    *("integral", "gain", "typical", "age", "first_loss", "peak", "size", "bias", "fast_mean", "fast_lagged"),
    *("slow_mean", "slow_lagged", "loss_mean", "loss_lagged", "side"),
)


def migrate(restore: Callable[[Any], Any], like: T) -> T:
    """Open a checkpoint of format 1 with Orbax, or any checkpointer that restores into a template.

    With `flax.serialization` this is not needed: `from_bytes` opens every format.

    Args:
        restore: Takes a template and returns the checkpoint, as `lambda like: checkpointer.restore(path, like)`.
        like: A pytree like the one that was saved, with its states built by the same calls.
    """

    def is_state(node: Any) -> bool:
        return isinstance(node, DualState | ProjectionState | SearchState)

    def template(node: Any) -> Any:
        if isinstance(node, SearchState):
            return node.inner_state
        if isinstance(node, ProjectionState):
            fields = {name: getattr(node, name) for name in _PROJECTION_1}
            return jax.tree.map(template, fields, is_leaf=is_state)
        return _template_of_format_1(node) if isinstance(node, DualState) else node

    def restored(node: Any, old: Any) -> Any:
        return serialization.from_state_dict(node, serialization.to_state_dict(old)) if is_state(node) else old

    return jax.tree.map(restored, like, restore(jax.tree.map(template, like, is_leaf=is_state)), is_leaf=is_state)


def _saved(state: DualState) -> Saved:
    """Every field by name, under the kind and the method. These are keys, so that all leaves are numbers."""
    rows, shared = parts_of(state)
    parts = serialization.to_state_dict({"rows": rows, "shared": shared})
    return {"format": FORMAT, state.kind: {type(shared.method).__name__: parts}}


def _restored(like: DualState, saved: Saved) -> DualState:
    rows, shared = parts_of(like)
    parts = _parts_of_format_1(like, saved) if "ledger" in saved else _parts(like, saved)
    method = _method(shared.method, parts["shared"].pop("method"))
    template = {"rows": rows, "shared": shared._replace(method=None)}  # type: ignore[arg-type]
    restored = serialization.from_state_dict(template, parts | {"shared": parts["shared"] | {"method": None}})
    restored = jax.tree.map(lambda leaf, old: jnp.asarray(leaf, old.dtype), restored, template)
    return with_parts(like, restored["rows"], restored["shared"]._replace(method=method))


def _parts(like: DualState, saved: Saved) -> Saved:
    if "format" not in saved:
        _expect("the entries", list(saved), "one dual state")
    if saved["format"] != FORMAT:
        _refuse(f"format {saved['format']}", f"format {FORMAT}", "Upgrade alx.")
    ((kind, by_method),) = ((key, value) for key, value in saved.items() if key != "format")
    ((method, parts),) = by_method.items()
    _expect("the kind", kind, like.kind)
    _expect("the method", method, type(like.method).__name__)
    _expect("bounds of shape", np.shape(parts["rows"]["bound"]), like.bound.shape)
    return {name: dict(part) for name, part in parts.items()}


def _method(like: Method, saved: Saved) -> Method:
    """The saved settings. A cap that only the template has still holds."""
    _expect("a method with the settings", sorted(saved), sorted(serialization.to_state_dict(like)))
    if saved["max_multiplier"] is None:
        saved = saved | {"max_multiplier": like.max_multiplier}
    method = serialization.from_state_dict(like, saved)
    return jax.tree.map(lambda x: jnp.asarray(x, float if np.asarray(x).dtype.kind == "f" else None), method)


def _expect(what: str, saved: Any, expected: Any) -> None:
    if saved != expected:
        _refuse(f"{what} {saved}", expected, "Restore into a state built by the same calls as the one saved.")


def _refuse(saved: str, expected: Any, remedy: str) -> None:
    path = serialization.current_path()
    raise ValueError(f"The checkpoint has {saved} at {path!r}, but the state to restore into has {expected}. {remedy}")


def _template_of_format_1(like: DualState) -> Saved:
    def zeros(*shape: int) -> Any:
        return jnp.zeros(shape)

    rows, shared = parts_of(like)
    return {
        "multiplier": zeros(*like.shape),
        "bound": rows.bound,
        "method": shared.method,
        "memory": zeros(*rows.bound.shape, len(_AUTO_1)) if isinstance(shared.method, Auto) else rows.memory,
        "overlap": zeros(*like.shape) if like.kind == "between" else None,
        "ledger": zeros(*rows.bound.shape, len(_LEDGER_1)),
        "clock": zeros(len(_CLOCK_1)),
    }


def _parts_of_format_1(like: DualState, saved: Saved) -> Saved:
    """Format 1 saved neither the kind nor the method's name, so only their traces can be checked."""
    kind, method = like.kind, like.method
    _expect("the kind", "between" if saved["overlap"] is not None else kind.replace("between", "with one side"), kind)
    _expect("bounds of shape", np.shape(saved["bound"]), like.bound.shape)
    _method(method, saved["method"])
    ledger, clock = _fields(_LEDGER_1, saved["ledger"]), _fields(_CLOCK_1, saved["clock"])
    multiplier, bound = side_multipliers(kind, jnp.asarray(saved["multiplier"])), jnp.asarray(saved["bound"])
    if kind == "between":
        multiplier += jnp.asarray(saved["overlap"])[..., None]
    window = Window(
        Sum(ledger["window_sum"], ledger["window_sum_low"]),
        ledger["window_size"].astype(jnp.int32) + ledger["window_size_low"].astype(jnp.int32),
        magnitude=exponent(ledger["peak"]),
        **{field: ledger[field] for field in ("typical_weight", "observations", "updates", "updated_at")},
    )
    counts = Clock.at_start()._replace(
        examples=Sum(clock["examples"], clock["examples_low"]),
        steps=clock["steps"],
        updates=ledger["updates"].max(),
        skipped=clock["skipped"],
    )
    memory, shared_memory = saved["memory"], method.init_shared()
    if isinstance(method, Auto):
        memory, shared_memory = _auto_of_format_1(_fields(_AUTO_1, memory), ledger, multiplier, shared_memory)
    rows = Rows(multiplier, bound, window, memory, _history_of_format_1(like, bound, ledger, saved["multiplier"]))
    summary = Summary.at_start()._replace(reach=ledger["peak"].max())
    shared = Shared(saved["method"], counts, shared_memory, summary, parts_of(like)[1].origin)
    return serialization.to_state_dict({"rows": rows, "shared": shared})


def _auto_of_format_1(memory: Saved, ledger: Saved, multiplier: Any, fresh: Any) -> tuple[Row, Any]:
    """The rule has changed. It goes on from the same λ, at a gain that is safe beside its lead, so λ does not jump."""
    rows = Row(multiplier, ledger["last"], 0 * multiplier, ledger["last"], ledger["last"])
    gain = jnp.min(memory["gain"], where=(multiplier != 0) & (memory["gain"] > 0), initial=jnp.inf)
    return rows, fresh._replace(prior=abs(multiplier).max(), damping=fresh.damping._replace(stiffness=LEAD / gain))


def _history_of_format_1(like: DualState, bound: Any, ledger: Saved, multiplier: Any) -> History:
    """Format 1 kept violations for each side, where format 2 keeps values for each element."""
    latest, mean = (value_of(like.kind, bound, ledger[field]) for field in ("last", "mean"))
    spread, jitter, misses = (least_side(like.kind, ledger[field]) for field in ("spread", "jitter", "misses"))
    wander = spread / 10  # Its mean spanned 100 observations at most, and must not pass for more.
    return History(latest, 0 * latest, jitter, mean, mean, wander, spread, 0 * spread, multiplier, mean, misses)


def _fields(names: tuple[str, ...], packed: Any) -> Saved:
    return dict(zip(names, jnp.unstack(jnp.asarray(packed), axis=-1), strict=True))


def _saved_fields(state: ProjectionState | SearchState) -> Saved:
    return serialization.to_state_dict(vars(state))


def _restored_projection(like: ProjectionState, saved: Saved) -> ProjectionState:
    """Format 1 had neither `kinked` nor `force`, and one residual and status for all the constraints."""
    if set(saved) == set(_PROJECTION_1):
        status = jnp.where(saved["unmet"] > 0, 2, saved["binding"].astype(jnp.int32))
        roster = like.roster._replace(
            residuals=jnp.full_like(like.roster.residuals, saved["residual"][..., None]),
            statuses=jnp.full_like(like.roster.statuses, status[..., None]),
        )
        saved = saved | serialization.to_state_dict(
            optax.tree.zeros_like({"kinked": like.kinked, "force": like.force}) | {"roster": roster}
        )
    return ProjectionState(**serialization.from_state_dict(vars(like), saved))


def _restored_search(like: SearchState, saved: Saved) -> SearchState:
    """Format 1 had the optimizer's state alone. The run goes on with its first round."""
    if "round" not in saved:
        saved = {"round": serialization.to_state_dict(like.round), "inner_state": saved}
    return SearchState(**serialization.from_state_dict(vars(like), saved))


serialization.register_serialization_state(SearchState, _saved_fields, _restored_search, override=True)
serialization.register_serialization_state(DualState, _saved, _restored)
serialization.register_serialization_state(ProjectionState, _saved_fields, _restored_projection, override=True)
