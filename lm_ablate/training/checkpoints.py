"""The last two checkpoints of a run, and forks: those that other runs go on from."""

import logging
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from lm_ablate.storage import atomic_file, require_format

FORMAT = 1
log = logging.getLogger(__name__)


def save_checkpoint(folder: Path, step: int, state: dict[str, Any]) -> None:
    """`state` holds only tensors and plain containers, so that loading runs no code."""
    _save(folder / f"checkpoint-{step:09d}.pt", state)
    discard_checkpoints(folder, keep=2)


def save_fork(folder: Path, step: int, state: dict[str, Any]) -> None:
    _save(folder / f"fork-{step:09d}.pt", state)


def _save(path: Path, state: dict[str, Any]) -> None:
    with atomic_file(path) as file:
        torch.save({"format": FORMAT, **state}, file)


def forks_in(folders: Iterable[Path]) -> dict[int, Path]:
    """By their steps."""
    files = (file for folder in folders for file in folder.glob("fork-*.pt"))
    return {int(file.stem.removeprefix("fork-")): file for file in files}


def latest_checkpoint(folder: Path, fork: Path | None = None) -> dict[str, Any] | None:
    for path in [*_newest_first(folder), *filter(None, [fork])]:
        try:
            # torch.load ignores the archive's checksums, and would accept a flipped bit.
            with zipfile.ZipFile(path) as archive:
                if member := archive.testzip():
                    raise zipfile.BadZipFile(f"wrong checksum in {member}")
            state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # Damage can surface as nearly any type.
            log.warning("%s is damaged (%s). Going back to the state before it.", path, error)
            continue
        require_format(path, state["format"], FORMAT)
        return state
    return None


def discard_checkpoints(folder: Path, keep: int = 0) -> None:
    for path in _newest_first(folder)[keep:]:
        path.unlink(missing_ok=True)


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("checkpoint-*.pt"), reverse=True)
