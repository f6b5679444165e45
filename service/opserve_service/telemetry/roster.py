"""How each of a server's processes is doing, in memory that they all share."""

import mmap

import numpy as np


class Roster:
    """Make it before the processes are forked. Each writes its own entries, and the supervisor those of the dead."""

    def __init__(self, processes: int) -> None:
        cells = np.frombuffer(mmap.mmap(-1, 3 * 8 * processes), np.int64).reshape(3, processes)
        self.ready, self.heartbeats, self.restarts = cells

    def replace(self, process: int) -> None:
        self.ready[process] = self.heartbeats[process] = 0
        self.restarts[process] += 1
