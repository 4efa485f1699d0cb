"""How much more memory this process may take."""

from contextlib import suppress
from pathlib import Path

import psutil

# A container's cap, under the two versions of control groups.
GROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def free_memory() -> int:
    process = psutil.Process()
    used, room = process.memory_info(), [psutil.virtual_memory().available]
    for file in GROUP_LIMITS:
        with suppress(OSError, ValueError):
            room.append(int(file.read_text()) - used.rss + used.shared)
    if psutil.LINUX:
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                room.append(limit - taken)
    return max(0, min(room))
