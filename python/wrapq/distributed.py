"""Shares a calibration between the ranks of torch.distributed."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from wrapq import _C


class TorchPeers(_C.Peers):
    """The ranks of a process group, by default of all processes."""

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        super().__init__()
        self._group = group
        self._device = "cuda" if dist.get_backend(group) == "nccl" else "cpu"

    def rank(self) -> int:
        return dist.get_rank(self._group)

    def size(self) -> int:
        return dist.get_world_size(self._group)

    def gather(self, own: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        # Copies, since a view would travel with all of its storage.
        sent = {name: tensor.detach().to("cpu", copy=True) for name, tensor in own.items()}
        parts: list[Any] = [None] * self.size()
        with _reporting_lost_ranks():
            dist.all_gather_object(parts, sent, self._group)
        return parts

    def sum(self, own: Tensor) -> Tensor:
        total = own.to(self._device, copy=True, memory_format=torch.contiguous_format)
        with _reporting_lost_ranks():
            dist.all_reduce(total, group=self._group)
        return total.to(own.device)


@contextlib.contextmanager
def _reporting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(
            f"calibrate: another rank has failed or does not answer. All must call calibrate. ({error})"
        ) from error


def current_peers() -> _C.Peers:
    """All ranks if torch.distributed is initialized, else this process alone."""
    return TorchPeers() if dist.is_available() and dist.is_initialized() else _C.Peers()
