"""Round-robin sharding of a batch across the processes that torchrun starts."""

import os
from datetime import timedelta

from usip_core.errors import InputError

_EXIT_BARRIER_TIMEOUT = timedelta(days=7)


class Worker:
    """This process's position in the job, from the variables RANK and WORLD_SIZE."""

    def __init__(self) -> None:
        rank, size = os.environ.get("RANK", "0"), os.environ.get("WORLD_SIZE", "1")
        if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
            raise InputError(f"RANK ({rank}) must be an integer below WORLD_SIZE ({size})")
        self.rank, self.world_size = int(rank), int(size)

    def select_indices(self, scan_count: int) -> range:
        """Return the batch indices that this process handles."""
        return range(self.rank, scan_count, self.world_size)

    def select_gpu(self) -> None:
        """Set the current CUDA device by LOCAL_RANK."""
        import torch

        if self.world_size > 1 and torch.cuda.is_available():
            local_rank = int(os.environ.get("LOCAL_RANK", self.rank))
            torch.cuda.set_device(local_rank % torch.cuda.device_count())

    def report_exit(self, has_failed: bool) -> None:
        """If `has_failed`, wait for all ranks: torchrun kills them at the first nonzero exit."""
        if self.world_size > 1 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            from torch.distributed import TCPStore

            store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            keys = [f"usip/finished/{rank}" for rank in range(self.world_size)]
            store.set(keys[self.rank], "")
            if has_failed:
                store.wait(keys, _EXIT_BARRIER_TIMEOUT)
