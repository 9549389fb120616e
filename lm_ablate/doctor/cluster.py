"""Trying a Slurm cluster with short real jobs, one for each kind of resources."""

import shutil
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import submitit
import torch

from lm_ablate.config.study import Study
from lm_ablate.doctor import host, training
from lm_ablate.doctor.findings import Advice, Check, Finding
from lm_ablate.errors import InputError
from lm_ablate.launchers.processes import prepare_to_fork
from lm_ablate.launchers.sbatch import Sender, Shape
from lm_ablate.launchers.slurm_queue import active_jobs, cancel_jobs, longest_job_seconds, slurm
from lm_ablate.stages.locks import Lock
from lm_ablate.stages.meeting import appears, meeting_place
from lm_ablate.storage import read_record, write_record
from lm_ablate.study.forecast.demands import uses_gpu

_FORMAT = 1
_POLL_SECONDS, _PATIENCE_SECONDS = 2, 120  # NFS may take a minute to show a new file.
_SILENT = (
    "`out` and the Python environment must be on a file system that the nodes share, and "
    "launcher.setup must load what they need. Its log is {}"
)


@dataclass(frozen=True)
class _Errand:
    """What a job is to try."""

    study: Study
    shape: Shape
    measures: bool
    inputs: list[str]
    folder: Path

    def report(self, rank: int) -> Path:
        return self.folder / f"{self.shape.resources}-{rank}.json"

    @property
    def ranks(self) -> int:
        return self.shape.devices * self.shape.nodes


def examine_cluster(
    study: Study, measures: bool, inputs: list[str], folder: Path, say: Callable[[str], None]
) -> Iterator[Finding]:
    remedy = "Run this on the cluster's login node, or leave out launcher=slurm."
    yield (found := Check("Slurm", lambda: slurm("sbatch", "--version").strip(), remedy).here())
    if found.state == "failed":
        return
    sender, lock = Sender(study.launcher, study.name, study.runs), Lock(folder)
    jobs: dict[str, tuple[_Errand, submitit.Job[Any]]] = {}
    lock.acquire()
    try:
        for shape in _shapes(study):
            errand, kind = _Errand(study, shape, measures, inputs, folder), shape.resources
            remedy = f"Lower launcher.{kind}.minutes. A job that needs longer requeues itself."
            yield Check(f"{kind} time", partial(_time_limit, study.launcher, kind), remedy).here()
            try:
                jobs[kind] = errand, sender.send(shape, "doctor", [partial(_work, errand)], ())[0]
            except InputError as error:
                yield Finding(f"{kind} job", "failed", "it was refused", str(error))
        for kind, (errand, job) in jobs.items():
            say(f"Waiting for the {kind} job, {job.job_id}. `squeue` tells why, if it takes long.")
            yield from _answers(errand, job)
    finally:
        cancel_jobs(active_jobs() & {job.job_id for _, job in jobs.values()})
        lock.release()


def _shapes(study: Study) -> list[Shape]:
    """Two ranks at most, on two nodes if a run spans several."""
    arm = training.leading_arm(study)
    shape = Shape("finetune", gpu=uses_gpu(study, arm), threads=arm.settings["trainer.threads"])
    nodes = min(arm.settings["trainer.nodes"], 2)
    devices = min(arm.settings["trainer.devices"], 2 // nodes)
    return [Shape(), shape, replace(shape, resources="pretrain", devices=devices, nodes=nodes)]


def _time_limit(launcher: Any, kind: str) -> str:
    """Slurm would accept a longer job, and never start it."""
    resources = getattr(launcher, kind)
    most = longest_job_seconds(resources.partition or launcher.partition) / 60
    if resources.minutes > most:
        raise ValueError(f"{resources.minutes} minutes exceed the partition's limit of {most:.0f}")
    return f"{resources.minutes} minutes are within the partition's limit"


def _answers(errand: _Errand, job: submitit.Job[Any]) -> Iterator[Finding]:
    while job.job_id in active_jobs():
        time.sleep(_POLL_SECONDS)
    kind, seen = errand.shape.resources, set()
    for rank in range(errand.ranks):
        # A job that failed has said why in its log, and is not worth a long wait.
        has_failed = job.paths.stdout.exists() and not job.paths.result_pickle.exists()
        if not appears(errand.report(rank), 3 * _POLL_SECONDS if has_failed else _PATIENCE_SECONDS):
            log = job.paths.stdout
            last = log.read_text(errors="replace").strip().splitlines()[-1:] if log.exists() else []
            cause = ": ".join(["it ended without an answer", *last])
            yield Finding(f"{kind} job", "failed", cause, _SILENT.format(log))
            return
        record = read_record(errand.report(rank), _FORMAT)
        for finding in (Finding(*each) for each in record["findings"]):
            finding = finding._replace(title=f"{kind} on {record['host']}, {finding.title}")
            if finding[:2] not in seen:
                seen.add(finding[:2])
                yield finding


def _work(errand: _Errand) -> None:
    """One rank of a job."""
    place, folder, shape = submitit.JobEnvironment(), errand.folder, errand.shape
    shared = "Set out= to a file system that all nodes share."
    checks = [host.versions_check(), *host.folder_checks(folder, errand.inputs)]
    checks += [Check("sharing", partial(_sees_the_lock, folder), shared)]
    checks += [Check("sbatch", _submits, "")] * (shape.resources == "prepare")
    findings = [check.here() for check in checks]
    prepare_to_fork()
    on_device = training.device_checks(errand.study, errand.measures, shape.gpu, folder)
    if shape.resources == "finetune":
        findings += [check.apart() for check in on_device if check.title in ("compiler", "device")]
    elif shape.resources == "pretrain":
        findings += [_all_reduce(errand, place.global_rank, place.local_rank)]
        findings += [check.apart() for check in on_device if place.global_rank == 0]
    record = {"host": socket.gethostname(), "findings": findings}
    write_record(errand.report(place.global_rank), record, _FORMAT)


def _sees_the_lock(folder: Path) -> str:
    if Lock(folder).acquire():
        raise OSError("this node could take a lock that the login node holds")
    return "the login node's lock holds here"


def _submits() -> str:
    if not shutil.which("sbatch"):
        raise Advice("is missing", "`tune` and waves under a job limit need it on the nodes.")
    return "is there"


def _all_reduce(errand: _Errand, rank: int, local_rank: int) -> Finding:
    """The ranks meet as a run's do."""
    if errand.ranks == 1:
        return host.all_reduce_on_this_host(0)
    file = errand.folder / "meeting.json"
    if rank == 0:
        write_record(file, meeting_place(errand.shape.nodes), _FORMAT)
    appears(file, 5 * _PATIENCE_SECONDS)
    device = torch.device("cuda", local_rank) if errand.shape.gpu else torch.device("cpu")
    where = read_record(file, _FORMAT)
    return host.all_reduce_check(where["host"], where["port"], rank, errand.ranks, device).apart()
