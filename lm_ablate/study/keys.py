"""What goes into a stage's key: all that decides its result, and nothing else."""

from typing import Any

from lm_ablate.storage import digest

# Raise a number whenever a change alters what that kind of stage produces, so that no stale
# result is served. `tests/study/test_reference_outputs.py` fails if that is forgotten.
REVISIONS = {
    "download": 1,
    "import": 1,
    "task": 1,
    "tokenizer": 1,
    "store": 1,
    "overlap": 1,
    "check": 1,
    "pretrain": 1,
    "eval": 1,
}

# A setting added after a release goes here with the value that keeps the old behaviour. While
# it has that value it stays out of keys, so users' finished stages stay valid.
NEUTRAL: dict[str, Any] = {
    "eval_at": [],
    "targets.unit": "token",
    "corpus.tokens": None,
    "frozen": False,  # An eval's options go by their own names.
    "prune_heads": False,
}

_PRESENTATION = ("title", "metrics", "micro_batch", "seeds", "skip")  # Of an eval's options.


def decides_result(key: str) -> bool:
    if key.startswith("evals."):
        return key.rpartition(".")[2] not in _PRESENTATION
    return key == "trainer.precision" or not key.startswith(("trainer.", "expect_leak"))


def deciding_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if decides_result(key)}


def stage_key(kind: str, settings: dict[str, Any], parents: dict[str, str]) -> str:
    return digest([kind, REVISIONS[kind], without_neutral(settings), parents])


def without_neutral(settings: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in settings.items() if k not in NEUTRAL or v != NEUTRAL[k]}
