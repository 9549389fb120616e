"""A study's `scales` block: how it fine-tunes and scores, where that depends on the scale."""

from lm_ablate.config.values import key_types
from lm_ablate.config.written.groups import Groups
from lm_ablate.config.written.layers import Layer
from lm_ablate.config.written.study_file import StudyFile
from lm_ablate.errors import noted_in, raise_problems, suggestion
from lm_ablate.evals.kinds import KINDS
from lm_ablate.evals.options import Recipe


def read_scales(file: StudyFile, groups: Groups) -> dict[str, Layer]:
    """Checks the scales that are not in use too: an arm passes over a key that it does not know."""
    listed = file.base["evals"].value if "evals" in file.base else []
    evals = {*groups.options("eval"), *(map(str, listed) if isinstance(listed, list) else ())}
    schemas: list[type] = [kind.options for kind in KINDS.values()]
    options = {key for schema in schemas for key in key_types(schema)}
    known = {f"finetune.{key}" for key in key_types(Recipe)}
    known |= {f"evals.{name}.{key}" for name in evals for key in options - {"kind"}}
    problems: list[str] = []
    for name, scale in file.scales.items():
        with noted_in(problems):
            groups.layer("scale", scale._replace(value=name))
        problems += [
            f"{given.place}: scales takes finetune.KEY and evals.NAME.KEY, not '{key}'."
            + suggestion(key, known)
            for key, given in scale.value.items()
            if key not in known
        ]
    raise_problems(problems)
    return {name: scale.value for name, scale in file.scales.items()}
