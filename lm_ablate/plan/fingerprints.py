"""Hashes of input files, remembered so that planning does not read a corpus twice."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lm_ablate.errors import InputError
from lm_ablate.storage import file_digest, read_record, write_record

FORMAT = 1
_SETTLED_SECONDS = 2  # A file this fresh could change again within one tick of its clock.


def _signature(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class Fingerprints:
    def __init__(self, runs: Path) -> None:
        self._file = runs / "fingerprints.json"
        self._known: dict[str, list] = {}
        self._has_news = False
        with suppress(OSError, InputError):
            self._known = read_record(self._file, FORMAT)["files"]

    def of(self, path: Path) -> str:
        try:
            signature = _signature(path)
            if (known := self._known.get(str(path))) and known[1] == signature:
                return known[0]
            content = file_digest(path)
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
        if time.time() - max(signature[1:]) / 1e9 > _SETTLED_SECONDS:
            self._known[str(path)], self._has_news = [content, signature], True
        return content

    def require_unchanged(self, inputs: Iterable[tuple[str, str]]) -> None:
        """A job can wait in a queue for days, and must not file new data under an old key."""
        for path, content in inputs:
            if self.of(Path(path)) != content:
                raise InputError(f"{path} changed after the study was planned. Run it again.")

    def save(self) -> None:
        if self._has_news:
            with suppress(OSError):
                write_record(self._file, {"files": self._known}, FORMAT, durable=False)
