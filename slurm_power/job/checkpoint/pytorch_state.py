"""Turns a program's objects into what torch.distributed.checkpoint takes, and back.

Left to itself, it loads only the keys that the target already has, so a fresh optimizer would silently stay empty. It
also turns numeric keys into text, and keeps one rank's copy of every name.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict as names
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.stateful import Stateful

from slurm_power.job.checkpoint.storage import CheckpointError

_DISTRIBUTED_TYPES = (torch.nn.Module, torch.optim.Optimizer)


def to_save(state: Mapping[str, Any], per_rank: Mapping[str, Any] | None, rank: int) -> dict[str, Any]:
    _check(state)
    saved = {}
    for key, value in state.items():
        with _no_first_step(value):
            content = _content(key, state)
        # A tuple is stored whole, so it comes back exactly as it was.
        saved[key] = content if isinstance(value, _DISTRIBUTED_TYPES) or _has_tensor(content) else (content,)
    for key, value in (per_rank or {}).items():
        saved[_rank_key(key, rank)] = (value.state_dict() if isinstance(value, Stateful) else value,)
    return saved


@contextmanager
def loading(
    state: MutableMapping[str, Any], per_rank: MutableMapping[str, Any] | None, rank: int, metadata: Metadata
) -> Iterator[dict[str, Any]]:
    """Yield the target to load into, and then hand its content to the program's objects."""
    _check(state)
    paths: set[tuple[Any, ...]] = set(metadata.planner_data.values())
    whole = {key for key, stored in metadata.state_dict_metadata.items() if not hasattr(stored, "size")}
    own = {_rank_key(key, rank): key for key in per_rank or {}}
    if missing := sorted({*state, *own} - {path[0] for path in paths}):
        raise CheckpointError(f"it has no {missing[0]!r}; leave that out of the state when you load")
    target = {key: (None,) if key in whole else _target(key, state, paths) for key in [*state, *own]}
    yield target
    for key in list(state):
        _restore(key, state, target[key][0] if key in whole else target[key])
    for stored, key in own.items():
        assert per_rank
        _assign(key, per_rank, target[stored][0])


def _check(state: object) -> None:
    if not (isinstance(state, Mapping) and state and all(isinstance(key, str) for key in state)):
        raise CheckpointError(f'the state is a {type(state).__name__}; give a dict with names, like {{"model": model}}')


def _rank_key(key: str, rank: int) -> str:
    return f"rank-{rank}/{key}"


def _content(key: str, state: Mapping[str, Any]) -> Any:
    value = state[key]
    if isinstance(value, torch.nn.Module):
        return names.get_model_state_dict(value)
    if isinstance(value, torch.optim.Optimizer):
        return names.get_optimizer_state_dict(_model_of(key, state), value)
    return value.state_dict() if isinstance(value, Stateful) else value


@contextmanager
def _no_first_step(value: Any) -> Iterator[None]:
    """PyTorch fills an optimizer that has no state by taking a step, which would change what Adam does next."""
    is_empty = isinstance(value, torch.optim.Optimizer) and not value.state
    if is_empty:
        value.state[next(parameter for group in value.param_groups for parameter in group["params"])] = {}
    try:
        yield
    finally:
        if is_empty:
            value.state.clear()


def _target(key: str, state: Mapping[str, Any], paths: set[tuple[Any, ...]]) -> Any:
    """It must have a place for everything that was saved under this key."""
    saved, is_optimizer = {path for path in paths if path[0] == key}, isinstance(state[key], torch.optim.Optimizer)
    content = _optimizer_target(key, state, saved) if is_optimizer else _content(key, state)
    if lost := sorted(".".join(map(str, path)) for path in saved if not _has_path(content, path[1:])):
        raise CheckpointError(f"the state has no place for its {lost[0]}; was it saved from this model?")
    return content


def _optimizer_target(key: str, state: Mapping[str, Any], saved: set[tuple[Any, ...]]) -> Any:
    state[key].zero_grad(set_to_none=True)  # With gradients about, PyTorch would not lay out its state.
    content = _content(key, state)
    # A parameter that has had no gradient yet has no state.
    stepped = {path[2] for path in saved if path[1:2] == ("state",)}
    content["state"] = {name: value for name, value in content["state"].items() if name in stepped}
    # A scheduler that is made after the load has not yet added its settings.
    for _, _, group, setting, *_ in (path for path in saved if path[1:2] == ("param_groups",)):
        if group < len(content["param_groups"]):
            content["param_groups"][group].setdefault(setting, None)
    return content


def _restore(key: str, state: MutableMapping[str, Any], content: Any) -> None:
    value = state[key]
    if isinstance(value, torch.nn.Module):
        names.set_model_state_dict(value, content)
    elif isinstance(value, torch.optim.Optimizer):
        options = names.StateDictOptions(strict=False)
        names.set_optimizer_state_dict(_model_of(key, state), value, content, options=options)
    else:
        _assign(key, state, content)


def _assign(key: str, state: MutableMapping[str, Any], content: Any) -> None:
    if isinstance(state[key], Stateful):
        state[key].load_state_dict(content)
    else:
        state[key] = content


def _model_of(key: str, state: Mapping[str, Any]) -> torch.nn.Module:
    """An optimizer's state is stored under its parameters' names, which hold across ranks and ways of sharding."""
    wanted = {id(parameter) for group in state[key].param_groups for parameter in group["params"]}
    for model in state.values():
        if isinstance(model, torch.nn.Module) and wanted <= set(map(id, model.parameters())):
            return model
    raise CheckpointError(f"no one module has all the parameters of {key!r}; add its model or a ModuleDict")


def _has_tensor(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(_has_tensor, value.values()))
    return any(map(_has_tensor, value)) if isinstance(value, list) else isinstance(value, torch.Tensor)


def _has_path(content: Any, path: tuple[Any, ...]) -> bool:
    for part in path:
        if isinstance(content, Mapping) and part in content:
            content = content[part]
        elif isinstance(content, Mapping) and part in map(str, content):
            content = next(value for key, value in content.items() if str(key) == part)
        elif isinstance(content, list) and isinstance(part, int) and part < len(content):
            content = content[part]
        else:
            return False
    return True
