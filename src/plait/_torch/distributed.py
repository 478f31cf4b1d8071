"""Process groups, and the bookkeeping of `DistributedDataParallel`."""

from typing import Any

import torch

ddp_pre_forward: Any = torch.nn.parallel.DistributedDataParallel._pre_forward
ddp_post_forward: Any = torch.nn.parallel.DistributedDataParallel._post_forward


def message_device(group: Any) -> Any:
    """Return the device that the group's back end needs small messages to be on."""
    return torch.distributed.distributed_c10d._get_object_coll_device(group)


def process_group(named: Any) -> Any:
    """Return the process group with this name. A group is returned as it is."""
    resolve = torch.distributed.distributed_c10d._resolve_process_group
    return resolve(named) if isinstance(named, str) else named  # type: ignore[arg-type]
