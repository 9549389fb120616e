"""`run`: do what is missing, then report."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

from lm_ablate.errors import raise_problems
from lm_ablate.study.manifest import Manifest
from lm_ablate.study.model import Study
from lm_ablate.study.plan import WHOLE, Part, Plan
from lm_ablate.study.publish import link_logs, publish
from lm_ablate.study.stage import COMPUTE, NEEDS_NETWORK, Stage
from lm_ablate.study.tuned import with_tuned_settings


def run_study(study: Study, part: Part = WHOLE) -> int:
    """Returns the exit status: 0, or 1 if a stage failed."""
    study, tunings = with_tuned_settings(study)
    plan = Plan.of(study)
    manifest = Manifest.of(plan, tunings)
    missing = plan.to_run(part)
    if missing:
        from lm_ablate.study.preflight import check_arms

        check_arms(study.arms)
    announce(plan, missing)
    plan.remember_fingerprints()
    manifest.save(study.runs)
    link_logs(manifest, study.runs)
    if missing and study.launcher["launcher"] == "slurm":
        from lm_ablate.study.slurm import submit

        print(submit(study, fetch(study, missing), "run", partial(_report, manifest, study.out)))
        return 0
    failures = run_here(study, missing)
    if full := [each for each in failures.values() if "disk is full" in each["cause"]]:
        say(
            f"The disk is full. Finished stages are safe: make room and run again ({len(full)} "
            "stopped)."
        )
    print(publish(manifest, study.out))
    return report_failures(failures)


def _report(manifest: Manifest, out: Path) -> None:
    print(publish(manifest, out))


def fetch(study: Study, stages: list[Stage]) -> list[Stage]:
    """Download here, since compute nodes may have no network, and read the tasks, which is quick
    and finds bad files while the user is still watching. Returns the stages that are left."""
    early = [stage for stage in stages if stage.kind in (*NEEDS_NETWORK, "task")]
    failures = run_here(study, early)
    raise_problems(
        f"{each['label']}: {each['cause']} (see {each['log']})" for each in failures.values()
    )
    return [stage for stage in stages if stage.kind not in (*NEEDS_NETWORK, "task")]


def run_here(study: Study, stages: list[Stage]) -> dict[str, dict[str, Any]]:
    """Raises for bad input that is found before training. Returns the other failures."""
    if not stages:
        return {}
    from lm_ablate.study.local import run_locally

    failures = run_locally(stages, study.runs, study.launcher)
    raise_problems(
        failure["cause"]
        for path, failure in failures.items()
        if failure["fault"] == "input" and not path.startswith((*COMPUTE, "overlap"))
    )
    return failures


def report_failures(failures: dict[str, dict[str, Any]]) -> int:
    for failure in failures.values():
        say(f"Failed: {failure['label']}: {failure['cause']}\n  Log: {failure['log']}")
    return int(bool(failures))


def announce(plan: Plan, missing: list[Stage]) -> None:
    study = plan.study
    for note in [
        *study.notes,
        *(f"{arm.name}: {note}" for arm in study.arms for note in arm.notes),
    ]:
        say(note)
    training = sum(stage.kind == "pretrain" for stage in missing)
    undone = len(plan.to_run())
    others = f" {undone - len(missing)} more are left to other parts." * (undone > len(missing))
    say(
        f"{study.name}: {len(study.arms)} arm(s), {study.seeds} seed(s), {len(plan.stages)} "
        f"stages. {len(plan.stages) - undone} are done and {len(missing)} are to run, "
        f"{training} of them pre-training.{others}"
    )


def say(text: str) -> None:
    """Progress goes to stderr, so that stdout holds the table alone."""
    print(text, file=sys.stderr, flush=True)
