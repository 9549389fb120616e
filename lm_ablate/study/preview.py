"""`--cfg` and `--dry-run`: what a study would do, with nothing run, written or downloaded."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from rich.cells import cell_len

from lm_ablate.config.study import Arm, Study
from lm_ablate.plan.graph import WHOLE, Part, Plan
from lm_ablate.plan.stage import PHASES, Stage
from lm_ablate.study.searched import with_searched_settings
from lm_ablate.study.short_finetuning import short_finetuning_warnings

_BYTES_PER_WEIGHT = 4
_CHECKPOINT_COPIES = 3 * 3  # Two and the one being written, each with weights and two moments.


def settings_text(study: Study) -> str:
    study, _ = with_searched_settings(study, required=False)
    shared = {
        "seeds": study.seeds,
        "evals": study.evals,
        "hold": study.hold,
    } | study.launcher_settings
    arms = {arm.name: {"vs": arm.baselines} | arm.settings for arm in study.arms}
    plain = shared | {"arms": arms}
    return yaml.dump(plain, Dumper=_NoAliases, sort_keys=False, allow_unicode=True).rstrip()


class _NoAliases(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def plan_text(study: Study, part: Part = WHOLE) -> str:
    from lm_ablate.plan.preflight import check_arms

    study, _ = with_searched_settings(study, required=False)
    plan = Plan.of(study)
    check_arms(study.arms)
    to_run = {stage.path: stage for stage in plan.to_run(part)}
    planned, undone, asked = (
        Counter(stage.kind for stage in stages)
        for stages in (plan.stages.values(), plan.to_run(), to_run.values())
    )
    stages = [
        [kind, planned[kind], planned[kind] - undone[kind], asked[kind]]
        for kind in PHASES
        if planned[kind]
    ]

    arms: list[list[Any]] = []
    flops = kept = scratch = 0.0
    for arm in study.arms:
        runs = {cell.stage for cell in plan.cells if cell.arm == arm.name and cell.eval is None}
        count = len(runs & to_run.keys())
        if (size := _size(arm, plan.stages[min(runs)])) is None:
            arms.append([arm.name, count, "unknown until fetched", "", "", ""])
            continue
        parameters, steps, tokens, cost = size
        weights = parameters * _BYTES_PER_WEIGHT
        flops += cost * count
        kept += weights * count * (1 + len(arm.settings.get("eval_at", ())))
        scratch = max(scratch, _checkpoint_bytes(arm, weights))
        arms.append(
            [
                arm.name,
                count,
                f"{parameters:,}",
                f"{steps:,}",
                f"{tokens:,}",
                f"{cost:.3g}",
            ]
        )

    lines = [
        f"{study.name}: {len(study.arms)} arm(s), {study.seeds} seed(s), "
        f"launcher={study.launcher_settings['launcher']}"
    ]
    lines += ["", *_table(["stage", "planned", "cached", "to run"], stages)]
    lines += [
        "",
        *_table(["arm", "runs to do", "parameters", "steps", "tokens", "FLOPs a run"], arms),
        "",
    ]
    lines.append(f"Pre-training still to do: {flops:.3g} FLOPs.")
    lines.append(
        f"Disk: {_bytes(kept)} of weights, and up to {_bytes(scratch)} of checkpoints for each "
        "running job."
    )
    lines += _store_lines([stage for stage in to_run.values() if stage.kind == "store"])
    lines += short_finetuning_warnings(plan)
    lines += study.all_notes
    return "\n".join(lines)


def _size(arm: Arm, run: Stage) -> tuple[int, int, int, float] | None:
    """Parameters, steps, tokens and FLOPs of one run."""
    from lm_ablate.models.building import count_steps
    from lm_ablate.plan.preflight import outline_model
    from lm_ablate.training.cost import cost_of, count_parameters

    if (model := outline_model(arm)) is None:
        return None
    steps = count_steps(model, run.settings, run.classes)
    tokens = steps * arm.settings.get("train.batch", 0) * model.layout.length
    return count_parameters(model), steps, tokens, tokens and tokens * cost_of(model).flops


def _checkpoint_bytes(arm: Arm, weights: float) -> float:
    keys = ("train.batch", "backbone.mem_len", "backbone.layers", "backbone.width")
    memory = math.prod(arm.settings.get(key) or 0 for key in keys)
    return _CHECKPOINT_COPIES * weights + 3 * _BYTES_PER_WEIGHT * memory


def _store_lines(stores: list[Stage]) -> list[str]:
    lines = []
    for store in stores:
        size = sum(Path(file).stat().st_size for file, _ in store.inputs)
        source = f"{_bytes(size)} of files" if size else "text that is still to be downloaded"
        lines.append(
            f"The token store takes 3 bytes a token, about as much as the plain text: {source}."
        )
    return lines


def _bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def _table(header: list[str], rows: list[list[Any]]) -> list[str]:
    cells = [[str(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(cell: str, column: int) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return padding + cell if column else cell + padding

    return [
        "  ".join(padded(cell, column) for column, cell in enumerate(row)).rstrip() for row in cells
    ]
