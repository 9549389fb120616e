"""Running one stage in this process: own it, do it, and mark it done last of all."""

import errno
import logging
import math
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from lm_ablate.errors import InputError
from lm_ablate.models.held_source import is_a_copy
from lm_ablate.models.loads import watching
from lm_ablate.plan.fingerprints import Fingerprints
from lm_ablate.plan.soundness import damage_in_product, note_load, record_contents
from lm_ablate.plan.stage import FORMAT, Stage, StageFolder
from lm_ablate.stages import check, corpus, evaluate, fetch, pretrain, task, trunk
from lm_ablate.stages.exits import Exit
from lm_ablate.stages.job import Job
from lm_ablate.stages.locks import HEARTBEAT_SECONDS, Lock
from lm_ablate.stages.meeting import appears, meeting_place
from lm_ablate.stages.provenance import code_version, library_versions
from lm_ablate.stopping import Stopped, ignore_signals, stop_at_once_on_signals
from lm_ablate.storage import PARTIAL_SUFFIX, read_record, write_record
from lm_ablate.training import progress
from lm_ablate.training.checkpoints import discard_checkpoints
from lm_ablate.training.journal import Diverged
from lm_ablate.training.machine import configure_process

_STAGE_CODE: dict[str, Callable[[Job], None]] = {
    "download": fetch.download,
    "import": fetch.import_model,
    "task": task.read_task,
    "tokenizer": corpus.make_tokenizer,
    "store": corpus.make_store,
    "text": corpus.read_text,
    "overlap": task.measure_overlap,
    "check": check.check_arm,
    "trunk": trunk.grow_trunk,
    "pretrain": pretrain.pretrain,
    "eval": evaluate.evaluate,
}
_MEETING_SECONDS = 1800  # For which other ranks wait on rank 0, whose imports may be slow.


@dataclass(frozen=True)
class Place:
    """This process's part in a stage."""

    gpu: bool = False
    rank: int = 0
    attempt: str = ""  # Shared by the ranks that were started together.
    waits: bool = False  # Whether to wait for another owner, having no launcher that would.
    deadline: float = math.inf


class _Warnings(logging.Handler):
    """Kept with the stage, since nobody reads the log of one that went well."""

    def __init__(self, folder: StageFolder) -> None:
        super().__init__(logging.WARNING)
        self._folder = folder

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            self._folder.add_warning(record.getMessage())


def run_stage(stage: Stage, runs: Path, place: Place) -> int:
    """Returns an `Exit`, or 128 plus the signal that stopped it. Takes over the process."""
    folder = StageFolder(runs, stage.path)
    lock = Lock(folder.folder, on_loss=lambda: os._exit(Exit.BUSY))
    is_owner = False
    try:
        stop_at_once_on_signals()
        if place.rank == 0:
            is_ready = all(StageFolder(runs, need).is_done for need in stage.needs)
            while (
                is_ready and not folder.is_done and not (is_owner := lock.acquire()) and place.waits
            ):
                time.sleep(HEARTBEAT_SECONDS)  # The owner may be our own last try, on a dead node.
            if not is_owner or folder.is_done:
                _invite(stage, folder, place, go=False)
                return Exit.DONE if folder.is_done else Exit.BUSY if is_ready else Exit.BLOCKED
            _begin(stage, folder)
            _invite(stage, folder, place, go=True)
        if not _join(stage, folder, place):
            return Exit.DONE
        _run(stage, runs, place, lock)
        return Exit.DONE
    except Stopped as stop:
        return 128 + stop.signal_number
    except Exception as error:
        ignore_signals()
        return _record_failure(folder, error)
    finally:
        ignore_signals()
        if is_owner:
            lock.release()


def _begin(stage: Stage, folder: StageFolder) -> None:
    folder.forget("failed")
    for litter in [*folder.folder.rglob(f"*{PARTIAL_SUFFIX}"), *folder.folder.glob(".meeting-*")]:
        litter.unlink()
    folder.write(
        "stage",
        {
            "kind": stage.kind,
            "label": stage.label,
            "settings": stage.settings,
            "parents": stage.parents,
        },
    )


def _run(stage: Stage, runs: Path, place: Place, lock: Lock) -> None:
    folder = StageFolder(runs, stage.path)
    _write_output_to(folder.log)
    logging.getLogger("lm_ablate").addHandler(_Warnings(folder))
    configure_process(stage.runtime.get("trainer.threads", 1))
    logging.info("%s: rank %d on %s", stage.label, place.rank, socket.gethostname())
    started, cpu_started = time.monotonic(), time.process_time()
    fingerprints = Fingerprints(runs)
    inputs = [*stage.inputs, *(each for own in stage.classes.values() for each in own.loads)]
    fingerprints.require_unchanged(inputs)
    for parent in stage.parents.values():
        if damage := damage_in_product(runs / parent, fingerprints):
            raise InputError(f"In runs/{parent}, {damage}. Run the study again to rebuild it.")

    def on_load(file: Path) -> None:
        if not (is_a_copy(file) or file.is_relative_to(runs.resolve()) or file in in_keys):
            note_load(folder.folder, file)

    in_keys = {Path(file) for file, _ in inputs}
    with watching(on_load) if stage.classes else nullcontext():
        _STAGE_CODE[stage.kind](Job(stage, runs, place.gpu, place.rank, place.deadline))
    fingerprints.require_unchanged(inputs)
    if place.rank > 0 or not lock.is_ours:
        return
    seconds = time.monotonic() - started
    if (training := folder.folder / progress.TRAINING_FILE).exists():  # It counts earlier tries.
        seconds = max(seconds, read_record(training, progress.FORMAT)["seconds"])
    ignore_signals()
    times = {
        "seconds": round(seconds, 2),
        "cpu_seconds": round(time.process_time() - cpu_started, 2),
    }
    details = {"libraries": library_versions(), "warnings": folder.warnings}
    record_contents(folder.folder)
    folder.write("done", code_version() | times | details)
    discard_checkpoints(folder.folder, keep=int(stage.runtime.get("trainer.keep_optimizer", False)))


def _record_failure(folder: StageFolder, error: Exception) -> Exit:
    with suppress(OSError):
        traceback.print_exception(error)
    with suppress(OSError):
        if isinstance(error, InputError):
            folder.mark_failed(str(error), "input")
        elif isinstance(error, Diverged | FloatingPointError):
            folder.mark_failed(str(error), "diverged")
        elif folder.read("failed") is None:  # The first rank to fail has the cause.
            folder.mark_failed(
                "the disk is full" if _is_full(error) else f"{type(error).__name__}: {error}"
            )
    return Exit.DISK_FULL if _is_full(error) else Exit.FAILED


def _is_full(error: BaseException | None) -> bool:
    """torch reports a failed write as another error, raised while handling the first."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return True
    return error is not None and _is_full(error.__context__)


def _meeting_file(folder: StageFolder, place: Place) -> Path:
    return folder.folder / f".meeting-{place.attempt}.json"


def _invite(stage: Stage, folder: StageFolder, place: Place, go: bool) -> None:
    """Tell the other ranks whether the stage is ours, and where to meet."""
    if stage.devices * stage.nodes > 1:
        meeting = {"go": go} | meeting_place(stage.nodes)
        write_record(_meeting_file(folder, place), meeting, FORMAT)


def _join(stage: Stage, folder: StageFolder, place: Place) -> bool:
    for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE"):
        os.environ.pop(name, None)
    if stage.devices * stage.nodes == 1:
        return True
    if not appears(_meeting_file(folder, place), _MEETING_SECONDS):
        raise TimeoutError("rank 0 never started")
    meeting = read_record(_meeting_file(folder, place), FORMAT)
    node, local = divmod(place.rank, stage.devices)
    # With LOCAL_RANK set, Lightning starts no processes of its own.
    os.environ.update(
        MASTER_ADDR=meeting["host"],
        MASTER_PORT=str(meeting["port"]),
        NODE_RANK=str(node),
        LOCAL_RANK=str(local),
    )
    return bool(meeting["go"])


def _write_output_to(log: Path) -> None:
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.stdout = sys.stderr = os.fdopen(2, "w", 1, "utf-8", "backslashreplace", closefd=False)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", force=True)
