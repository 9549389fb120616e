"""The one exception for bad input, and help in wording it."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Something the user gave us is wrong. The message names the cause and where it lies."""


class _Problems(InputError):
    def __init__(self, problems: list[str]) -> None:
        super().__init__(f"{len(problems)} problems:" + "".join(f"\n- {p}" for p in problems))
        self.problems = problems


@contextmanager
def noted_in(problems: list[str]) -> Iterator[None]:
    """Add what an `InputError` says to `problems`, and go on after the block."""
    try:
        yield
    except InputError as error:
        problems += error.problems if isinstance(error, _Problems) else [str(error)]


def raise_problems(problems: Iterable[str]) -> None:
    """Raise all the problems as one error, so that they can be mended in one go."""
    distinct = list(dict.fromkeys(problems))
    if len(distinct) == 1:
        raise InputError(distinct[0])
    if distinct:
        raise _Problems(distinct)


def suggestion(given: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or all of them if they are few."""
    choices = sorted(known)
    if close := difflib.get_close_matches(given, choices, n=1):
        return f" Did you mean '{close[0]}'?"
    return f" Choose from: {', '.join(choices)}." if 0 < len(choices) <= 20 else ""


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(
        f'{what} needs the {extra} extra. In a clone, run: pip install ".[{extra}]". For a wheel '
        f"or a git URL, add [{extra}] as the README shows."
    )


def require_choice(key: str, value: object, choices: Iterable[object]) -> None:
    allowed = list(choices)
    if value not in allowed:
        raise InputError(f"{key} is {value!r}; it must be one of {', '.join(map(str, allowed))}.")


def first_line(error: BaseException) -> str:
    """Libraries' messages often run on for a page."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
