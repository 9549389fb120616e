"""What a release promises, read from whichever `lm_ablate` is imported.

`record.py` stores it for a release, and the tests compare today's with that.
"""

import contextlib
import inspect
import io
import re

import lm_ablate
from lm_ablate.cli import main
from lm_ablate.config.resolve import resolve_study
from lm_ablate.plan.graph import Plan

# The inputs are those of the stored workspace. What is not given would be downloaded.
ARGUMENTS = {
    "chinese": ["corpus.path=text.jsonl"],
    "history": ["evals.wordsim.path=pairs.tsv"],
    "rates": ["corpus.path=text.jsonl"],
}
VARIATIONS = [
    ["xlnet", "seeds=1", "scale=base"],
    ["xlnet", "seeds=1", "scale=small", "hold=flops", "eval_at=[0.5]", "corpus.path=text.jsonl"],
    ["factorial", "seeds=1", "scale=smoke", "evals=[blimp,heads,cmrc]", "finetune.seeds=2"],
]


def study_commands(names):
    return [[name, *ARGUMENTS.get(name, ())] for name in sorted(names)] + VARIATIONS


def planned_stages(study, arguments):
    """path -> label"""
    plan = Plan.of(resolve_study(study, arguments))
    return {path: stage.label for path, stage in plan.stages.items()}


def interface():
    commands = re.findall(r"^    (\w+)  ", printed("--help"), re.MULTILINE)
    return {
        "python": {k: v for name in lm_ablate.__all__ for k, v in _members(name)},
        "flags": {
            name: sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", _options(name))))
            for name in commands
        },
        "keys": _keys(),
        "choices": {
            topic: re.findall(r"^  (\w+)", printed("list", topic), re.MULTILINE)
            for topic in ("studies", "objectives", "backbones", "evals", "corpora", "scales")
        },
    }


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main(arguments)
    return text.getvalue()


def _options(command):
    return printed(command, "--help").partition("\noptions:")[2].partition("\nexamples:")[0]


def _keys():
    """heading -> key -> default"""
    parts = (part.partition(":\n") for part in printed("list", "keys").split("\n\n"))
    return {head: dict(word.split("=", 1) for word in body.split()) for head, _, body in parts}


def _members(name):
    """An export and the public members that we gave it, each with its parameters if it has any."""
    export = getattr(lm_ablate, name)
    yield name, _parameters(export)
    for owner in getattr(export, "__mro__", ()):
        if owner.__module__.startswith("lm_ablate"):
            for member in (each for each in vars(owner) if not each.startswith("_")):
                yield f"{name}.{member}", _parameters(inspect.getattr_static(export, member))


def _parameters(member):
    member = getattr(member, "__func__", member)
    if inspect.isclass(member):
        member = member.__new__ if issubclass(member, tuple) else member.__init__
    if not inspect.isfunction(member):
        return None
    return "; ".join(
        f"{each.name} {each.kind.name}" + f" = {each.default!r}" * (each.default is not each.empty)
        for each in inspect.signature(member).parameters.values()
    )
