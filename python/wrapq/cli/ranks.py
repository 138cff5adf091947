"""The command under torchrun."""

import contextlib
import os
import sys
from collections.abc import Iterator
from datetime import timedelta

# A rank with no share waits for a whole stage, which takes far longer than a step of training.
_LONGEST_WAIT = timedelta(hours=12)


def _is_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def own_rank() -> int:
    """0 for a process that is alone. Only rank 0 prints and writes."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return int(dist.get_rank())
    return int(os.environ["RANK"]) if _is_launched() else 0


@contextlib.contextmanager
def joined_ranks() -> Iterator[None]:
    """Under torchrun, joins the other ranks, each on its own GPU if there are enough."""
    import torch
    import torch.distributed as dist

    if not _is_launched() or dist.is_initialized():
        yield
        return
    has_own_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_own_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_own_gpu else "gloo", timeout=_LONGEST_WAIT)
    try:
        yield
    finally:
        dist.destroy_process_group()
