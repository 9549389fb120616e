"""Settings that came after the first release, and so must not disturb what users have cached."""

from dataclasses import field, fields
from functools import cache
from typing import Any


def added(default: Any) -> Any:
    """A dataclass field whose default keeps the old behaviour.

    At that default it stays out of every stage's settings, and so out of all keys. The code that
    takes the setting must therefore have the same default.
    """
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata={"neutral": default})
    return field(default=default, metadata={"neutral": default})


@cache
def neutral_values(schema: type) -> dict[str, Any]:
    return {f.name: f.metadata["neutral"] for f in fields(schema) if "neutral" in f.metadata}
