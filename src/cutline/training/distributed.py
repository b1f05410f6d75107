"""Data-parallel training with torch.distributed, when launched by torchrun."""

import atexit
import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

from cutline.errors import CutlineError
from cutline.utils.parameter_names import format_parameter

if TYPE_CHECKING:
    from torch import nn

# A process blocks at a barrier while others encode a whole dataset or write the model.
_COLLECTIVE_TIMEOUT = timedelta(hours=24)


@dataclass(frozen=True)
class ProcessGroup:
    """This process's device and rank. The defaults describe a single process."""

    device: str
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    """The number of processes on this machine, which share a cache."""
    is_distributed: bool = False

    @classmethod
    def from_environment(cls, device: str) -> Self:
        """Join the process group that torchrun's environment variables describe, if any."""
        if "LOCAL_RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return cls(device)
        if device not in ("cpu", "cuda"):
            raise CutlineError(
                f"{format_parameter('device', device)} is not supported under torchrun. "
                "Use cpu or cuda."
            )
        # If imported after initialization, this module would keep a reference to the group in
        # its default arguments, which would outlive `_destroy_process_group`.
        import torch.distributed.nn

        local_rank = int(os.environ["LOCAL_RANK"])
        if device == "cuda":
            device = f"cuda:{local_rank % torch.cuda.device_count()}"
            torch.cuda.set_device(device)
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group(
                "gloo" if device == "cpu" else "nccl", timeout=_COLLECTIVE_TIMEOUT
            )
            atexit.register(_destroy_process_group)
        rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        local_world_size = int(os.getenv("LOCAL_WORLD_SIZE", world_size))
        return cls(device, rank, world_size, local_rank, local_world_size, is_distributed=True)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """Return every process's `value` in rank order. Blocks until all have called it."""
        if not self.is_distributed:
            return [value]
        from torch import distributed

        values: list[Any] = [None] * self.world_size
        distributed.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        self.gather(None)

    def map[T, R](self, function: Callable[[T], R], inputs: Sequence[T]) -> list[R]:
        """Shard `inputs` across the processes, and return all results, in order, to each."""
        shards = self.gather([function(value) for value in inputs[self.rank :: self.world_size]])
        return [
            shards[index % self.world_size][index // self.world_size]
            for index in range(len(inputs))
        ]

    def fill_cache_and_read[T, R](self, read: Callable[[list[T]], R], inputs: list[T]) -> R:
        """Call the cached function `read`, after each local process has cached a shard."""
        if self.world_size > 1:
            read(inputs[self.local_rank :: self.local_world_size])
            self.barrier()
        return read(inputs)

    @contextlib.contextmanager
    def local_main_first(self) -> Iterator[None]:
        """Run the block on local rank 0 first, so that the other ranks hit the cache."""
        if self.local_rank:
            self.barrier()
        yield
        if not self.local_rank:
            self.barrier()

    def wrap_module(self, module: "nn.Module") -> "nn.Module":
        """Wrap `module` so that its gradients are averaged across the processes."""
        if not self.is_distributed:
            return module
        from torch.nn.parallel import DistributedDataParallel

        gc.collect()  # frees the previous phase's wrapper, with its gradient buckets and hooks
        return DistributedDataParallel(module, find_unused_parameters=True, broadcast_buffers=False)


def _destroy_process_group() -> None:
    """The group's threads stop only when nothing references it. A thread that is still freeing a
    tensor at interpreter shutdown aborts the process."""
    from torch import distributed

    gc.collect()
    if distributed.is_initialized():
        distributed.destroy_process_group()
