"""PyTorch: batches and slots as tensors, and a module's state as weights."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Unpack

import numpy as np
import torch
from torch.utils.data import IterableDataset

from shmbuf import (
    Batch,
    Batches,
    Replay,
    SchemaError,
    Slot,
)
from shmbuf.adapter import leaves, local_state, nest, slot_bytes
from shmbuf.integrations._common import (
    ROW_NAMES,
    from_bits,
)
from shmbuf.integrations._sampling import SampleOptions, Sampling
from shmbuf.integrations._torch_weights import publish_module, read_into_module, weights_spec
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


class TensorBatch(dict[str, Any]):
    """A dict of tensors by field, with the attributes of a `Batch`. `as_tensors` returns it.

    An attribute that does not apply is None. ``ids``, ``step_ids`` and ``sources`` stay NumPy
    arrays, ready for `Replay.update_priorities` and `Replay.update`. A NumPy mask such as
    ``sources == 0`` can index a tensor on any device.

    Attributes:
        ids: As for `Batch`.
        step_ids: As for `Batch`.
        sources: As for `Batch`.
        weights: As for `Batch`, as a tensor.
        discounts: As for `Batch`, as a tensor.
        mask: As for `Batch`, as a tensor.
        valid: As for `Slot`, as a tensor.
    """

    ids: NDArray[np.int64] | None = None
    step_ids: NDArray[np.int64] | None = None
    sources: NDArray[np.int64] | None = None
    weights: torch.Tensor | None = None
    discounts: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    valid: torch.Tensor | None = None

    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> TensorBatch:
        """Moves every tensor to a device. Those that are already there are not copied.

        Args:
            device: Where the tensors go.
            non_blocking: As for ``torch.Tensor.to``.

        Returns:
            A new batch. This one is not changed.
        """
        return _mapped(self, lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> TensorBatch:
        """Copies every tensor to pinned memory. A DataLoader with ``pin_memory=True`` calls this.

        Returns:
            A new batch. This one is not changed.
        """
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
    """Turns a batch, a slot or a dict of arrays into tensors, which on the CPU share its memory.

    The tensors of a slot that is being read keep their values after its ``with`` block. Torch has
    no read-only tensors, so do not write to them. A batch's tensors are always contiguous, for
    which a double buffer's fields are copied.

    Args:
        arrays: A `Batch`, a `Slot`, or a nested dict of arrays.
        device: Where the tensors go. A slot goes to another device in one copy.
        fields: The spec's fields. With them, a dict's uint16 arrays for bfloat16 fields, as in a
            dump, are taken as their bits.
        copy: Whether to copy on the CPU too.

    Returns:
        The tensors, nested as the arrays are.

    Raises:
        SchemaError: ``arrays`` is something else.
        ShmbufError: CUDA cannot pin the ring's slots. The slot can still be read.
    """
    if not isinstance(arrays, Mapping):
        raise SchemaError(
            f"expected a Batch, a Slot or a dict of arrays, got {type(arrays).__name__}; "
            "for the steps of a double buffer use TensorSteps"
        )
    device = torch.device(device)
    is_batch = isinstance(arrays, Batch)
    if fields:
        arrays = from_bits(arrays, fields)
    if isinstance(arrays, Slot) and device.type != "cpu":
        tensors = _slot_on(device, arrays)
    else:
        tensors = _mapped(arrays, lambda array: _moved(_shared(array), device, copy))
    if is_batch:  # those of a double buffer are strided
        tensors = _mapped(tensors, torch.Tensor.contiguous)
    if isinstance(arrays, Slot) and (valid := arrays.valid) is not None:
        tensors.valid = torch.tensor(valid, device=device)
    return tensors


def _moved(tensor: torch.Tensor, device: torch.device, copy: bool) -> torch.Tensor:
    return tensor.clone() if copy and device.type == "cpu" else tensor.to(device)


class _Writable:
    """Hides an array's read-only flag, since torch cannot honour the flag and warns about it."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.owner = array
        self.__array_interface__ = {**array.__array_interface__, "data": (address(array), False)}


def _shared(value: object) -> torch.Tensor:
    array = np.asarray(value)
    if array.dtype.name == "bfloat16":  # torch does not know ml_dtypes
        return _shared(array.view(np.int16)).view(torch.bfloat16)
    if not array.size:  # it has no address to share
        array = np.empty(array.shape, array.dtype)
    # Torch gets a view, not the array itself. By that a slot sees that its memory is still in use,
    # and keeps a writer's tensor from changing it after the `with` block.
    return torch.from_numpy(array.view() if array.flags.writeable else np.asarray(_Writable(array)))


def _views(arrays: Mapping[str, Any], block: NDArray[np.uint8], moved: torch.Tensor) -> TensorBatch:
    """Cuts ``moved``, which is ``block`` as a tensor, into the views that ``arrays`` are of it."""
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
    transfers.pin(slot, device)
    try:
        return _views(slot, block, transfers.start(slot, block, device))
    finally:
        transfers.finish()  # the caller may end the lease at any moment


class TensorSteps(Iterator[list[TensorBatch]]):
    """The steps of a double buffer, each a list of minibatches on ``device``.

    The tensors are contiguous, and never change, however long they are kept. For CUDA, both slots
    are pinned and one asynchronous copy moves a step. It is split into fields on the device.

    Args:
        batches: The result of `Arena.batches`.
        device: Where the tensors go.
        copy: Whether to copy, on the CPU, even the arrays that are contiguous already.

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
        transfers.pin(self._batches, self._device)  # first, so that a failure loses no step
        step = next(self._batches)
        moved = transfers.start(step, step.block, self._device)
        # A step's rows lie side by side, so its fields are strided.
        whole = _mapped(_views(step.whole, step.block, moved), self._contiguous)
        minibatches = []
        for start in range(0, len(step.whole.ids), self._batch_size):
            rows = slice(start, start + self._batch_size)
            minibatches.append(batch := _mapped(whole, operator.itemgetter(rows)))
            for name in ROW_NAMES:
                if (array := getattr(whole, name)) is not None:
                    setattr(batch, name, array[rows])
        return minibatches

    def _contiguous(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._copy:
            return tensor.clone(memory_format=torch.contiguous_format)
        return tensor.contiguous()


class ReplayDataset(IterableDataset[TensorBatch]):
    """A dataset that samples a replay buffer without end, and gives each batch as a `TensorBatch`.

    Give its DataLoader ``batch_size=None``. Each worker attaches to the arena, and draws its own
    rows. Getting a batch can raise the errors of `Replay.sample`.

    Args:
        replay: The buffer, from `Arena.replay`.
        batch_size: The rows, or the sequences, in one batch.
        timeout: The most seconds to wait for each batch.
        **options: The sampling options of `BatchSpec`, such as ``n_step`` and ``length``, and the
            ``uniform`` of `Replay.sample`.

    Raises:
        SchemaError: ``replay`` is not a replay buffer, or an option is invalid or does not suit it.
        TypeError: An option is unknown.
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
