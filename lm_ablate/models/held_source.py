"""Importing the user's source as it was read, whatever has become of its files since."""

import importlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from lm_ablate.errors import InputError
from lm_ablate.models.loads import is_users, modules_used, watching
from lm_ablate.storage import file_digest, signature_of

Sources = tuple[tuple[str, str], ...]  # (path within the folder, text)


class Imported(NamedTuple):
    module: ModuleType
    loads: dict[str, str]  # The hash of each other file that importing it read.


_imported: dict[tuple[str, Sources, Path | None], Imported] = {}
_copies: list[tempfile.TemporaryDirectory[str]] = []


def import_held(
    module: str, sources: Sources, folder: Path | None, afresh: bool = False
) -> Imported:
    """With `afresh`, it is imported again if a file that it loaded has changed."""
    known = _imported.get(key := (module, sources, folder))
    if known is None or (afresh and any(content_of(Path(f)) != c for f, c in known.loads.items())):
        _imported[key] = _import(module, sources, folder)
    return _imported[key]


def content_of(file: Path) -> str:
    return _content(file, tuple(signature_of(file))) if file.is_file() else ""


@lru_cache(4096)
def _content(file: Path, _signature: tuple[int, ...]) -> str:
    return file_digest(file)


def _import(name: str, sources: Sources, folder: Path | None) -> Imported:
    """From a private copy, so that the code is the code that was hashed."""
    copy = tempfile.TemporaryDirectory(prefix="lm_ablate_code_")
    root, texts = Path(copy.name).resolve(), [text for _, text in sources]
    for relative, text in sources:
        (root / relative).parent.mkdir(parents=True, exist_ok=True)
        (root / relative).write_text(text, "utf-8")
    packages = {Path(relative).parts[0].removesuffix(".py") for relative, _ in sources}
    for other, module in list(sys.modules.items()):  # Two users' files may share a name.
        if isinstance(getattr(module, "__dict__", {}).get("__loader__"), _AsIfInPlace):
            del sys.modules[other]
    for other in modules_used(texts, packages):  # So that what those load is seen each time.
        sys.modules.pop(other, None)
    opened: list[Path] = []
    with _without_originals(sources), watching(opened.append):
        if name in sys.modules:
            raise InputError(f"{name}.py has the name of a module that is in use. Rename it.")
        _copies.append(copy)
        sys.path.insert(0, str(root))
        sys.meta_path[:] = [_FINDER, *(each for each in sys.meta_path if each is not _FINDER)]
        _FINDER.places |= dict.fromkeys(packages, (root, folder or root))
        try:
            module = importlib.import_module(name)
        except Exception as error:
            raise InputError(f"{name}.py cannot be imported: {error!r}") from error
    own = {(folder or root) / relative for relative, _ in sources}
    files = {*opened, *modules_used(texts, packages).values()} - own
    return Imported(module, {str(f): content_of(f) for f in files if not is_a_copy(f)})


def is_a_copy(file: Path) -> bool:
    return any(file.is_relative_to(Path(copy.name).resolve()) for copy in _copies)


@contextmanager
def _without_originals(sources: Sources) -> Iterator[None]:
    """A notebook may have imported the same files. It keeps its modules, and we get ours."""
    names = (path.removesuffix(".py").removesuffix("/__init__") for path, _ in sources)
    found = {name: sys.modules.get(name) for name in (each.replace("/", ".") for each in names)}
    files = {name: getattr(module, "__file__", None) for name, module in found.items()}
    theirs = {name: sys.modules.pop(name) for name, f in files.items() if f and is_users(f)}
    try:
        yield
    finally:
        sys.modules.update(theirs)


class _AsIfInPlace(SourceFileLoader):
    """Gives a copy the `__file__` of its original, so that it finds the files beside that."""

    original = ""

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = self.original
        super().exec_module(module)


class _Finder:
    """Prefers the copies even if the user's code puts its own folder first in `sys.path`."""

    def __init__(self) -> None:
        self.places: dict[str, tuple[Path, Path]] = {}  # The copy and the original, by package.

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (place := self.places.get(name.partition(".")[0])) is None:
            return None
        root, folder = place
        spec = PathFinder.find_spec(name, path or [str(root)])
        if not (spec and spec.origin and Path(spec.origin).is_relative_to(root)):
            return None
        spec.loader = loader = _AsIfInPlace(name, spec.origin)
        loader.original = str(folder / Path(spec.origin).relative_to(root))
        return spec


_FINDER = _Finder()
