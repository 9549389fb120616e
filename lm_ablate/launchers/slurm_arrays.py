"""Submitting stages to Slurm as a chain of job arrays.

Each array starts when the one before it has ended in any way, so `launcher.max_jobs` caps the
whole submission. A job whose parent stage failed ends at once, and the last job always runs.
"""

import io
import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import submitit

from lm_ablate.errors import InputError
from lm_ablate.launchers.base import Work
from lm_ablate.launchers.slurm_jobs import run_last, run_preparation, run_task
from lm_ablate.launchers.slurm_queue import active_jobs, array_size_limit, slurm
from lm_ablate.plan.stage import COMPUTE, NEEDS_NETWORK, Stage, StageFolder, last_job_folder
from lm_ablate.stages.locks import Lock
from lm_ablate.stages.provenance import PACKAGE, SNAPSHOT_STAMP, code_version
from lm_ablate.storage import digest, file_digest, folder_name

_LAST_JOB_MINUTES = 30


@dataclass(frozen=True)
class _Shape:
    """What the jobs of one array have in common."""

    resources: str  # prepare, pretrain or finetune
    devices: int = 1
    nodes: int = 1
    gpu: bool = False
    threads: int = 1


def submit(launcher: Any, work: Work) -> str:
    """Queue the stages that are neither done nor queued, and `work.then` after them."""
    stages, runs = work.stages, work.runs
    slurm("sbatch", "--version")
    last = last_job_folder(runs, work.study, work.command)
    with _one_submission_at_a_time(runs):
        # A tuning's last job submits too, and must not count itself.
        active = active_jobs() - {os.environ.get("SLURM_JOB_ID")}
        queued = {s.path: _active_job(StageFolder(runs, s.path), active) for s in stages}
        # Only now, for a job may have finished its stage since the study was planned.
        new = [s for s in stages if not queued[s.path] and not StageFolder(runs, s.path).is_done]
        assert not any(stage.kind in NEEDS_NETWORK for stage in new)
        waiting = {job for job in queued.values() if job}
        if not new and (job := _active_job(last, active)):
            return f"Nothing to submit: {len(waiting)} job(s) are queued, and job {job} after them."
        submitter = _Submitter(launcher, work, {job.partition("_")[0] for job in waiting})
        submitter.prepare([stage for stage in new if stage.kind not in COMPUTE])
        computing = sorted((stage for stage in new if stage.kind in COMPUTE), key=_position)
        for shape, group in groupby(computing, _shape):
            submitter.array(shape, list(group))
        # An earlier last job would report an earlier plan, or race this one.
        if stale := _active_job(last, active):
            slurm("scancel", stale)
        job = submitter.last(last, work.then)
    name = shlex.quote(work.study)
    return (
        f"Submitted {len(new)} stage(s); job {job} runs after them. Follow them with "
        f"`lm-ablate status {name}`, and stop them with `lm-ablate cancel {name}`."
    )


def _active_job(folder: StageFolder, active: set[str]) -> str | None:
    job = folder.read("job")
    return job["id"] if job and job["id"] in active else None


def _shape(stage: Stage) -> _Shape:
    resources = "pretrain" if stage.runtime.get("distributed") else "finetune"
    computes = stage.kind == "eval" or resources == "pretrain"
    gpu = computes and stage.runtime["trainer.accelerator"] != "cpu"
    return _Shape(
        resources if computes else "prepare",
        stage.devices,
        stage.nodes,
        gpu,
        stage.runtime["trainer.threads"],
    )


def _position(stage: Stage) -> tuple[bool, str]:
    return stage.kind == "eval", repr(_shape(stage))


@contextmanager
def _one_submission_at_a_time(runs: Path) -> Iterator[None]:
    lock = Lock(runs / "slurm")
    while not lock.acquire():
        time.sleep(0.2)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """Hide the variables of the job that we may be in, but not where Slurm's settings are."""
    needed = {name: value for name, value in os.environ.items() if name.startswith("SLURM_CONF")}
    # submitit would print sbatch's complaint as well as raise it.
    with submitit.helpers.clean_env(), redirect_stderr(io.StringIO()):
        os.environ.update(needed)
        yield


class _Submitter:
    def __init__(self, launcher: Any, work: Work, earlier: set[str]) -> None:
        self._launcher, self._study, self._runs = launcher, work.study, work.runs
        self._code = snapshot_code(work.runs)
        self._after = earlier

    def prepare(self, stages: list[Stage]) -> None:
        if stages:
            work = partial(run_preparation, stages, self._runs, self._launcher.max_restarts)
            (job,) = self._send(_Shape("prepare"), "prepare", [work])
            for stage in stages:
                self._note(StageFolder(self._runs, stage.path), job)

    def array(self, shape: _Shape, stages: list[Stage]) -> None:
        limit, restarts = array_size_limit(), self._launcher.max_restarts
        for first in range(0, len(stages), limit):
            chunk = stages[first : first + limit]
            works = [partial(run_task, stage, self._runs, shape.gpu, restarts) for stage in chunk]
            for stage, job in zip(chunk, self._send(shape, chunk[0].kind, works), strict=True):
                self._note(StageFolder(self._runs, stage.path), job)

    def last(self, folder: StageFolder, then: Callable[[], Any]) -> str:
        (job,) = self._send(_Shape("prepare"), "last", [partial(run_last, then, folder)])
        self._note(folder, job)
        return job.job_id

    def _note(self, folder: StageFolder, job: submitit.Job[Any]) -> None:
        folder.forget("failed")
        log = job.paths.folder.name, job.paths.stdout.name
        folder.write("job", {"id": job.job_id, "log": "/".join(["runs", "slurm", *log])})

    def _send(
        self, shape: _Shape, role: str, works: Sequence[Callable[[], Any]]
    ) -> list[submitit.Job[Any]]:
        # -P: a checkout in the working folder must not shadow the snapshot.
        executor = submitit.SlurmExecutor(
            self._runs / "slurm" / "logs", python=f"{shlex.quote(sys.executable)} -P"
        )
        executor.update_parameters(**self._parameters(shape, role))
        try:
            with _outside_any_job(), executor.batch():
                jobs = [executor.submit(work) for work in works]
        except submitit.core.utils.FailedJobError as error:
            raise InputError(
                f"Slurm refused the {role} job. Check launcher.{shape.resources}.*; a cluster "
                f"without GPUs needs trainer.accelerator=cpu. It said: {str(error).strip()}"
            ) from error
        self._after = {jobs[0].job_id.partition("_")[0]}
        return jobs

    def _parameters(self, shape: _Shape, role: str) -> dict[str, Any]:
        launcher, resources = self._launcher, getattr(self._launcher, shape.resources)
        minutes = min(resources.minutes, _LAST_JOB_MINUTES) if role == "last" else resources.minutes
        gpus = ":".join(filter(None, ["gpu", resources.gpu_type, str(shape.devices)]))
        cpus = max(resources.cpus, shape.threads)
        return {
            "job_name": f"{folder_name(self._study)}-{role}",
            "account": launcher.account,
            "qos": launcher.qos,
            "partition": resources.partition or launcher.partition,
            "constraint": resources.constraint,
            "time": minutes,
            "nodes": shape.nodes,
            "ntasks_per_node": shape.devices,
            "cpus_per_task": cpus,
            "srun_args": [f"--cpus-per-task={cpus}", "--kill-on-bad-exit=1"],
            "mem": f"{round(resources.memory_gb * shape.devices * 1024)}M",
            "gres": gpus if shape.gpu else None,
            "signal_delay_s": min(launcher.warning_seconds, 30 * minutes),
            "array_parallelism": launcher.max_jobs,
            "dependency": "afterany:" + ":".join(sorted(self._after)) if self._after else None,
            "stderr_to_stdout": True,
            "wckey": None,
            "additional_parameters": {"requeue": True},
            "setup": [
                *launcher.setup,
                f"export PYTHONPATH={shlex.quote(str(self._code))}${{PYTHONPATH:+:$PYTHONPATH}}",
            ],
        }


def snapshot_code(runs: Path) -> Path:
    """A folder with a copy of the package, which jobs import in place of the installed one.

    Users' own classes need no copy here: their source travels inside each stage.
    """
    files = sorted(
        file
        for file in PACKAGE.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts and file.name != SNAPSHOT_STAMP
    )
    contents = [(file.relative_to(PACKAGE).as_posix(), file_digest(file)) for file in files]
    folder = runs / "code" / digest([contents, code_version()])
    if not (stamp := folder / PACKAGE.name / SNAPSHOT_STAMP).exists():
        shutil.copytree(
            PACKAGE, stamp.parent, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
        )
        stamp.write_text(code_version()["commit"])
    return folder
