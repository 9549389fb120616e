"""Which files the user's code loads besides its own source, since results depend on those too."""

import ast
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import FrameType
from typing import Any

import lm_ablate

# Even if installed for development, these are libraries, whose versions the report lists.
_LIBRARIES = ("lm_ablate", "torch", "lightning", "transformers", "numpy", "__main__")
_OURS = str(Path(lm_ablate.__file__).parent) + os.sep
_NOT_THEIRS = (
    *(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib", "platlib")),
    *("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "<"),
    _OURS,
)
_CACHES = ("site-packages", "dist-packages", "torchinductor", ".triton")
_watchers: list[Callable[[Path, bool], None]] = []


def is_users(file: str) -> bool:
    return not file.startswith(_NOT_THEIRS) and not any(name in file for name in _CACHES)


def modules_used(texts: Iterable[str], held: Iterable[str]) -> dict[str, Path]:
    """The user's modules that these sources import, at any depth, but for the `held` packages."""
    found: dict[str, Path] = {}
    pending, skipped = [(text, "") for text in texts], {*held, *_LIBRARIES}
    while pending:
        for name in _imported_by(*pending.pop()):
            if name not in found and name.partition(".")[0] not in skipped:
                with suppress(OSError, SyntaxError, ValueError):
                    if (file := _file_of(name)) and file.suffix == ".py" and is_users(str(file)):
                        package = name if file.stem == "__init__" else name.rpartition(".")[0]
                        pending.append((ast.unparse(ast.parse(file.read_bytes())), package))
                        found[name] = file
    return found


def _imported_by(text: str, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(text)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                start = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{start}.{alias.name}" for alias in node.names]
        for parts in (name.split(".") for name in names):
            yield from (".".join(parts[:count]) for count in range(1, len(parts) + 1))


def _file_of(name: str) -> Path | None:
    """Without importing it."""
    if file := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"):
        return Path(file).resolve()
    top, *rest = name.split(".")
    spec = importlib.util.find_spec(top)
    for part in rest:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    return Path(spec.origin).resolve() if spec and spec.origin and spec.has_location else None


@contextmanager
def watching(on_load: Callable[[Path], None]) -> Iterator[None]:
    """Tells once of each file that the user's code reads through Python, and has not written."""
    seen: set[Path] = set()

    def watcher(file: Path, writes: bool) -> None:
        if file not in seen and (writes or file.is_file()):
            seen.add(file)
            if not writes:
                on_load(file)

    _install()
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


@cache
def _install() -> None:
    sys.addaudithook(_on_event)  # It cannot be removed again.


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _watchers or isinstance(arguments[0], int):
        return
    name = os.fsdecode(arguments[0])
    if is_users(name) and _is_users_call(sys._getframe(1)):
        with suppress(ValueError):
            name = importlib.util.source_from_cache(name)
        if is_users(str(file := Path(name).resolve())) and "__pycache__" not in name:
            _watchers[-1](file, bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))


def _is_users_call(frame: FrameType | None) -> bool:
    """Whether the nearest caller that is no library is theirs, and not ours.

    What a library reads while it is imported, or for a traceback, is not for them. It depends on
    the command and on what was imported before, and would give one class several keys.
    """
    while frame and not frame.f_code.co_filename.startswith(_OURS):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _LIBRARIES and is_users(frame.f_code.co_filename):
            return True
        if package == "linecache" or frame.f_code.co_name == "<module>":
            return False
        frame = frame.f_back
    return False
