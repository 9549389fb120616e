"""Settings by dotted key, and how a new one leaves what users have cached alone."""

from collections.abc import Mapping
from dataclasses import field, fields
from functools import cache
from typing import Any


def section(settings: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The keys directly below `name`, without that prefix."""
    parts = ((key.rpartition("."), value) for key, value in settings.items())
    return {leaf: value for (owner, _, leaf), value in parts if owner == name}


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
