"""Which checks run, and where."""

import shutil
import uuid
from collections.abc import Callable, Iterator

from lm_ablate.config.study import Study
from lm_ablate.doctor import host, training
from lm_ablate.doctor.cluster import examine_cluster
from lm_ablate.doctor.findings import Finding
from lm_ablate.launchers.processes import prepare_to_fork
from lm_ablate.plan.preflight import check_arms
from lm_ablate.study.forecast.demands import uses_gpu
from lm_ablate.study.searched import with_searched_settings
from lm_ablate.text.reading.files import find_files
from lm_ablate.training.machine import count_gpus


def examine(study: Study, measures: bool, say: Callable[[str], None]) -> Iterator[Finding]:
    study, _ = with_searched_settings(study, required=False)
    check_arms(study.arms)
    folder = study.runs / "doctor" / f"visit-{uuid.uuid4().hex[:8]}"
    inputs = _inputs(study)
    checks = [host.versions_check(), *host.folder_checks(folder, inputs)]
    try:
        yield from (findings := [check.here() for check in checks])
        if any(each.state == "failed" and each.title in ("out", "locks") for each in findings):
            return
        if study.launcher_settings["launcher"] == "slurm":
            yield from examine_cluster(study, measures, inputs, folder, say)
            return
        prepare_to_fork()
        gpu = uses_gpu(study, training.leading_arm(study))
        yield host.all_reduce_on_this_host(count_gpus() * gpu)
        yield from (check.apart() for check in training.device_checks(study, measures, gpu, folder))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _inputs(study: Study) -> list[str]:
    """The files that the study names. It need not name any yet."""
    named = sorted({path for _, path in study.named_paths})
    return [str(file.absolute()) for file in find_files(named, "the study")]
