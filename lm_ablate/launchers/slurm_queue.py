"""Asking Slurm. `sacct`, which submitit relies on, fails on clusters without accounting."""

import getpass
import math
import re
import shutil
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from operator import mul

from lm_ablate.errors import InputError


def slurm(*command: str) -> str:
    if shutil.which(command[0]) is None:
        raise InputError(f"launcher=slurm needs Slurm, and there is no `{command[0]}` here.")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise InputError(f"`{command[0]}` failed: {done.stderr.strip()}")
    return done.stdout


def active_jobs() -> set[str]:
    """The ids of this user's pending and running jobs, with array tasks as `JOB_INDEX`."""
    if shutil.which("squeue") is None:
        return set()  # The folder was copied from a cluster.
    return set(
        slurm(
            "squeue", "--noheader", "--array", "--all", "--user", getpass.getuser(), "--format=%i"
        ).split()
    )


def array_size_limit() -> int:
    found = re.search(r"MaxArraySize\s*=\s*(\d+)", slurm("scontrol", "show", "config"))
    return max(int(found[1]), 1) if found else 1000


def seconds_left(job: str) -> float:
    """Infinite if it has no limit, or Slurm does not answer."""
    with suppress(InputError):
        left = slurm("squeue", "--noheader", "--jobs", job, "--format=%L")
        if numbers := re.findall(r"\d+", left):  # [days-][hours:]minutes:seconds
            return sum(map(mul, map(int, reversed(numbers)), (1, 60, 3600, 86_400)))
    return math.inf


def was_preempted(job: str) -> bool:
    return re.search(r"\bPreemptTime=\d", slurm("scontrol", "show", "job", job)) is not None


def cancel_jobs(jobs: Iterable[str]) -> None:
    if ids := list(jobs):
        slurm("scancel", *ids)
