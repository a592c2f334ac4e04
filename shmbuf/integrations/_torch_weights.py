"""A torch module's state as weights."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from shmbuf import Field, SchemaError, Weights, WeightsSpec
from shmbuf.adapter import origin
from shmbuf.integrations._common import quoted

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def weights_spec(module: torch.nn.Module) -> WeightsSpec:
    """Makes a spec with a field for each tensor in a module's ``state_dict``, under the same name.

    The names leave out what ``torch.compile`` and ``DistributedDataParallel`` add, so learner and
    actors may each wrap the module, or any part of it, in their own way. A buffer that holds
    Inf or NaN now, such as an attention mask, is exempt from the guard.

    Args:
        module: The module, or one like it. It may be on the meta device.

    Returns:
        The spec, for `allocate`.

    Raises:
        SchemaError: The module has no state, or some that is not a dense tensor.
    """
    state, fields = _state_of(module), {}
    names = _unwrapped_names(module, state)
    for key, tensor in _tensors_in(state).items():
        name = names[key]
        exempt = not (
            isinstance(tensor, torch.nn.Parameter) or tensor.is_meta or tensor.isfinite().all()
        )
        try:
            dtype = str(tensor.dtype).removeprefix("torch.")
            fields[name] = Field(tuple(tensor.shape), dtype, check=not exempt)
        except SchemaError as error:
            raise SchemaError(f"no field can hold the module's {name!r}: {error}") from None
    if not fields:
        raise SchemaError(f"{type(module).__name__} has no parameters or buffers to publish")
    return WeightsSpec(fields)


def publish_module(
    weights: Weights, module: torch.nn.Module, *, timeout: float | None = None
) -> int:
    """Publishes a module's state, from any device. Floats are cast to the spec's dtypes.

    Args:
        weights: From ``arena.weights()``, with a spec from `weights_spec`.
        module: The module whose ``state_dict`` is published.
        timeout: As for `Weights.publish`.

    Returns:
        The new version's number.

    Raises:
        SchemaError: The module does not match the spec. Also any error of `Weights.publish`.
    """
    state = _state_of(module)
    tensors = {name: state[key] for name, key in _matched(weights, module, state).items()}
    return weights.publish(tensors, timeout=timeout)


def read_into_module(
    weights: Weights, module: torch.nn.Module, *, newer_than: int = 0, timeout: float | None = None
) -> int:
    """Waits for a version above ``newer_than``, and loads the newest into a module on any device.

    A module on the CPU is filled in place. The hooks of ``load_state_dict`` run afterwards.

    Args:
        weights: From ``arena.weights()``, with a spec from `weights_spec`.
        module: The module to fill. Its floats may have other dtypes than the spec's.
        newer_than: The version that the module has already.
        timeout: The most seconds to wait for such a version.

    Returns:
        The number of the version that was loaded.

    Raises:
        SchemaError: The module does not match the spec, or ties weights that differ in the version
            that was read. Also any error of `Weights.read_into`.
    """
    state, fields = _state_of(module), weights.spec.fields
    keys = _matched(weights, module, state)
    tensors = {name: state[key].detach() for name, key in keys.items()}
    dtypes = {name: _dtype_to_read(fields[name], tensor) for name, tensor in tensors.items()}
    ties = _ties({name: state[key] for name, key in keys.items()})
    in_place = all(_can_fill(tensor, dtypes[name]) for name, tensor in tensors.items())
    # A tensor that was made in inference mode can be written only in inference mode.
    with torch.inference_mode(any(tensor.is_inference() for tensor in tensors.values())):
        host = tensors | {
            name: torch.empty(tensors[name].shape, dtype=dtypes[name], device="cpu")
            for name in (ties if in_place else tensors)
        }
        version = weights.read_into(host, newer_than=newer_than, timeout=timeout)
        _check_ties(ties, host)
        if not in_place:
            # No bytecode runs inside this loop, so Ctrl-C cannot leave the module half new.
            deque(map(torch.Tensor.copy_, tensors.values(), host.values()), maxlen=0)
        # This copies only what `state_dict` gave as a copy, and tells autograd of the change.
        state.update((keys[name], tensor) for name, tensor in tensors.items())
        module.load_state_dict(state)
    torch.clear_autocast_cache()  # or an autocast block would go on with casts of the old weights
    return version


def _ties(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Finds tied weights. It maps each later name of a tensor to that tensor's first name."""
    first: dict[int, str] = {}
    pairs = ((name, first.setdefault(id(tensor), name)) for name, tensor in tensors.items())
    return {name: earlier for name, earlier in pairs if name != earlier}


def _check_ties(ties: Mapping[str, str], read: Mapping[str, torch.Tensor]) -> None:
    for name, earlier in ties.items():
        one, other = read[name], read[earlier]
        if not (one.equal(other) or one.allclose(other, rtol=0, atol=0, equal_nan=True)):
            raise SchemaError(
                f"this module ties {name!r} to {earlier!r}, but the publisher's differ, so it "
                "cannot hold both. Tie the same weights in the learner and in the actors"
            )


def _dtype_to_read(field: Any, tensor: torch.Tensor) -> torch.dtype:
    stored: torch.dtype = getattr(torch, field.dtype)
    return tensor.dtype if stored in _FLOATS and tensor.dtype in _FLOATS else stored


def _can_fill(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return type(tensor) is torch.Tensor and tensor.is_cpu and tensor.dtype == dtype


def _state_of(module: torch.nn.Module) -> dict[str, Any]:
    if not isinstance(module, torch.nn.Module):
        raise SchemaError(f"expected a torch.nn.Module itself, got {type(module).__name__}")
    return module.state_dict(keep_vars=True)


def _tensors_in(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Checks that the state has only dense tensors, and returns those that are not empty."""
    for name, value in state.items():
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            raise SchemaError(
                f"the module's {name!r} is not a dense tensor, so no field can hold it; "
                "make it one, or publish a submodule that does not have it"
            )
        if torch.nn.parameter.is_lazy(value):
            raise SchemaError(f"the module's {name!r} has no shape yet; call the module once first")
    return {name: tensor for name, tensor in state.items() if tensor.numel()}


def _unwrapped_names(module: torch.nn.Module, state: Mapping[str, Any]) -> dict[str, str]:
    """For each key of the state, what it would be if no part were compiled or data-parallel."""
    inner = set()  # the paths of the modules that such a wrapper holds
    for name, part in module.named_modules(remove_duplicate=False):
        path = tuple(name.split(".")) if name else ()
        if path[-1:] == ("_orig_mod",):
            inner.add(path)
        if isinstance(part, DataParallel | DistributedDataParallel):
            inner.add((*path, "module"))

    def unwrapped(key: str) -> str:
        path = tuple(key.split("."))
        return ".".join(word for end, word in enumerate(path, 1) if path[:end] not in inner)

    return {key: unwrapped(key) if inner else key for key in state}


def _matched(weights: Weights, module: torch.nn.Module, state: Mapping[str, Any]) -> dict[str, str]:
    """For each field, the key of its tensor in the module's state."""
    tensors, fields = _tensors_in(state), weights.spec.fields
    keys = {key: key for key in tensors}
    if keys.keys() != fields.keys():
        keys = {name: key for key, name in _unwrapped_names(module, tensors).items()}
    matches = {
        name
        for name, key in keys.items()
        if isinstance(field := fields.get(name), Field) and field.shape == tensors[key].shape
    }
    if unlike := {*keys, *fields} - matches:
        raise SchemaError(
            f"the module and {origin(weights)[1]!r} differ in the name or the shape of "
            f"{quoted(sorted(unlike))}; make the spec with weights_spec, from a module like this "
            "one, with the same parametrizations"
        )
    return keys
