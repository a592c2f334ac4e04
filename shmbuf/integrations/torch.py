"""PyTorch: batches and slots as tensors, and a module's state as weights."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Unpack

import numpy as np
import torch
from torch.utils.data import IterableDataset

from shmbuf import (
    Batch,
    Batches,
    Field,
    Replay,
    SchemaError,
    Slot,
    Weights,
    WeightsSpec,
)
from shmbuf.adapter import leaves, local_state, nest, origin, slot_bytes
from shmbuf.integrations._common import (
    ROW_NAMES,
    from_bits,
    quoted,
)
from shmbuf.integrations._sampling import SampleOptions, Sampling
from shmbuf.integrations._transfer import Transfers, address

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = [
    "ReplayDataset",
    "TensorBatch",
    "TensorSteps",
    "as_tensors",
    "publish_module",
    "read_into_module",
    "weights_spec",
]

Fields: TypeAlias = Mapping[str, Any]

_EXTRAS = ("weights", "discounts", "mask")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class TensorBatch(dict[str, Any]):
    """Tensors by field, with the attributes of a `Batch`. Those that do not apply are None.

    ``ids``, ``step_ids`` and ``sources`` stay NumPy arrays, ready for `Replay.update_priorities`
    and `Replay.update`. A NumPy mask such as ``sources == 0`` also indexes a tensor on any device.
    ``valid`` is a slot's.
    """

    ids: NDArray[np.int64] | None = None
    step_ids: NDArray[np.int64] | None = None
    sources: NDArray[np.int64] | None = None
    weights: torch.Tensor | None = None
    discounts: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    valid: torch.Tensor | None = None

    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> TensorBatch:
        """Moves every tensor. Those that are already there are not copied."""
        return _mapped(self, lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> TensorBatch:
        """What a DataLoader with ``pin_memory=True`` calls."""
        return _mapped(self, torch.Tensor.pin_memory)


def _mapped(source: Mapping[str, Any], convert: Callable[[Any], Any]) -> TensorBatch:
    result = TensorBatch(nest((path, convert(value)) for path, value in leaves(source)))
    if isinstance(source, Batch | TensorBatch):
        for name in ROW_NAMES:
            setattr(result, name, getattr(source, name))
        for name in _EXTRAS:
            if (value := getattr(source, name)) is not None:
                setattr(result, name, convert(value))
    if isinstance(source, TensorBatch) and source.valid is not None:
        result.valid = convert(source.valid)
    return result


def as_tensors(
    arrays: Mapping[str, Any],
    *,
    device: torch.device | str = "cpu",
    fields: Fields | None = None,
    copy: bool = False,
) -> TensorBatch:
    """A batch, a slot or a dict of arrays as tensors, which on the CPU share its memory.

    The tensors of a slot that is being read keep their values after its ``with`` block.
    Torch has no read-only tensors, so do not write to those of a slot that is being read. A slot
    goes to another device in one copy. With the spec's ``fields``, a dict's uint16 arrays for
    bfloat16 fields, as in a dump, are taken as their bits.
    """
    if not isinstance(arrays, Mapping):
        raise SchemaError(
            f"expected a Batch, a Slot or a dict of arrays, got {type(arrays).__name__}; "
            "for the steps of a double buffer use TensorSteps"
        )
    device = torch.device(device)
    if fields:
        arrays = from_bits(arrays, fields)
    if isinstance(arrays, Slot) and device.type != "cpu":
        tensors = _slot_on(device, arrays)
    else:
        tensors = _mapped(arrays, lambda array: _moved(_shared(array), device, copy))
    if isinstance(arrays, Slot) and (valid := arrays.valid) is not None:
        tensors.valid = torch.tensor(valid, device=device)
    return tensors


def _moved(tensor: torch.Tensor, device: torch.device, copy: bool) -> torch.Tensor:
    return tensor.clone() if copy and device.type == "cpu" else tensor.to(device)


class _Writable:
    """A read-only array without that flag, which torch cannot honour and so warns about."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.owner = array
        self.__array_interface__ = {**array.__array_interface__, "data": (address(array), False)}


def _shared(value: object) -> torch.Tensor:
    array = np.asarray(value)
    if array.dtype.name == "bfloat16":  # torch does not know ml_dtypes
        return _shared(array.view(np.int16)).view(torch.bfloat16)
    if not array.size:  # it has no address to share
        array = np.empty(array.shape, array.dtype)
    # A slot tells a view from its own array, and stops a writer's from writing after its block.
    return torch.from_numpy(array.view() if array.flags.writeable else np.asarray(_Writable(array)))


def _views(arrays: Mapping[str, Any], block: NDArray[np.uint8], moved: torch.Tensor) -> TensorBatch:
    """What the arrays are to the block, the result is to the tensor that the block has become."""
    start = address(block)

    def view(array: NDArray[Any]) -> torch.Tensor:
        if not array.size:
            return moved.new_empty(array.shape, dtype=getattr(torch, array.dtype.name))
        width = array.itemsize
        strides = [stride // width for stride in array.strides]
        elements = moved.view(getattr(torch, array.dtype.name))
        return elements.as_strided(array.shape, strides, (address(array) - start) // width)

    return _mapped(arrays, view)


def _slot_on(device: torch.device, slot: Slot) -> TensorBatch:
    block, transfers = slot_bytes(slot), local_state(slot, Transfers)
    try:
        return _views(slot, block, transfers.start(slot_bytes(slot, in_arena=True), device))
    finally:
        transfers.finish()  # the caller may end the lease at any moment


class TensorSteps(Iterator[list[TensorBatch]]):
    """The steps of a double buffer, each a list of minibatches on ``device``.

    The tensors never change, however long they are kept. On the CPU they view the step's memory.
    For CUDA, both slots are pinned and one asynchronous copy moves a step.

    Args:
        batches: The result of `Arena.batches`.
        device: Where the tensors go.
        copy: Whether to copy each step on the CPU too.

    Raises:
        SchemaError: ``batches`` is something else.
    """

    def __init__(
        self, batches: Batches, *, device: torch.device | str = "cpu", copy: bool = False
    ) -> None:
        if not isinstance(batches, Batches):
            raise SchemaError(f"expected arena.batches(), got {batches!r:.200}")
        self._batches, self._device = batches, torch.device(device)
        self._copy = copy and self._device.type == "cpu"
        self._batch_size = batches.spec.batch_size

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[TensorBatch]:
        transfers = local_state(self._batches, Transfers)
        transfers.finish()  # which frees the last step's slot for the packer
        step = next(self._batches)
        moved = transfers.start(step.block, self._device)
        whole = _views(step.whole, step.block, moved.clone() if self._copy else moved)
        minibatches = []
        for start in range(0, len(step.whole.ids), self._batch_size):
            rows = slice(start, start + self._batch_size)
            minibatches.append(batch := _mapped(whole, operator.itemgetter(rows)))
            for name in ROW_NAMES:
                if (array := getattr(whole, name)) is not None:
                    setattr(batch, name, array[rows])
        return minibatches


class ReplayDataset(IterableDataset[TensorBatch]):
    """Batches from a replay buffer, without end. Give its DataLoader ``batch_size=None``.

    The options are those of `BatchSpec`, with the ``uniform`` of `Replay.sample`, and ``timeout``
    is for each batch. Every worker joins as a peer and draws rows of its own.
    """

    def __init__(
        self,
        replay: Replay,
        batch_size: int,
        *,
        timeout: float | None = None,
        **options: Unpack[SampleOptions],
    ) -> None:
        if not isinstance(replay, Replay):
            raise SchemaError(f"expected arena.replay(), got {replay!r:.200}")
        self._replay, self._timeout = replay, timeout
        self._sampling = Sampling("ReplayDataset", replay.spec, options, batch_size)

    def __iter__(self) -> Iterator[TensorBatch]:
        draw, size = self._sampling.draw, self._sampling.options.batch_size
        # Not a generator, which Timeout or PeerDied would end for good.
        return iter(lambda: as_tensors(draw(self._replay, size, timeout=self._timeout)), None)


def weights_spec(module: torch.nn.Module) -> WeightsSpec:
    """A field for each tensor in the module's ``state_dict``, under the same name.

    A buffer that holds Inf or NaN now, such as an attention mask, is exempt from the guard.
    """
    fields = {}
    for name, tensor in _tensors_in(_state_of(module)).items():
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
    return weights.publish(_matched(weights, _state_of(module)), timeout=timeout)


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
        SchemaError: The module does not match the spec. Also any error of `Weights.read_into`.
    """
    state, fields = _state_of(module), weights.spec.fields
    tensors = {name: tensor.detach() for name, tensor in _matched(weights, state).items()}
    dtypes = {name: _dtype_to_read(fields[name], tensor) for name, tensor in tensors.items()}
    # Only in this mode can a tensor be written that was made in it.
    with torch.inference_mode(any(tensor.is_inference() for tensor in tensors.values())):
        if all(_can_fill(tensor, dtypes[name]) for name, tensor in tensors.items()):
            version = weights.read_into(tensors, newer_than=newer_than, timeout=timeout)
        else:
            host = {
                name: torch.empty(tensor.shape, dtype=dtypes[name], device="cpu")
                for name, tensor in tensors.items()
            }
            version = weights.read_into(host, newer_than=newer_than, timeout=timeout)
            # No bytecode runs inside this loop, so Ctrl-C cannot leave the module half new.
            deque(map(torch.Tensor.copy_, tensors.values(), host.values()), maxlen=0)
        # This copies only what `state_dict` gave as a copy, and tells autograd of the change.
        state.update(tensors)
        module.load_state_dict(state)
    return version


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
    """All but the empty ones, which have nothing to send."""
    for name, value in state.items():
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            raise SchemaError(
                f"the module's {name!r} is not a dense tensor, so no field can hold it; "
                "make it one, or publish a submodule that does not have it"
            )
        if torch.nn.parameter.is_lazy(value):
            raise SchemaError(f"the module's {name!r} has no shape yet; call the module once first")
    return {name: tensor for name, tensor in state.items() if tensor.numel()}


def _matched(weights: Weights, state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    tensors, fields = _tensors_in(state), weights.spec.fields
    matches = {
        name
        for name, tensor in tensors.items()
        if isinstance(field := fields.get(name), Field) and field.shape == tensor.shape
    }
    if unlike := {*tensors, *fields} - matches:
        raise SchemaError(
            f"the module and {origin(weights)[1]!r} differ in the name or the shape of "
            f"{quoted(sorted(unlike))}; make the spec with weights_spec, from a module like this "
            "one, and pass the module from inside a DistributedDataParallel or torch.compile"
        )
    return tensors
