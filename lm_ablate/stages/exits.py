"""How a stage's process tells its launcher what happened, even if it could write no file."""

from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BUSY = 3  # Another command owns the stage.
    BLOCKED = 4  # A stage that it needs is not done.
    DISK_FULL = 5
