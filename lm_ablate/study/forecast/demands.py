"""The time and memory that a run takes: as measured, or else from stated assumptions."""

from functools import cache
from typing import NamedTuple

from lm_ablate.backbones.xl import TransformerXL
from lm_ablate.config.study import Arm, Study
from lm_ablate.objectives.base import Objective
from lm_ablate.stages.pretrain import accumulation_for
from lm_ablate.study.forecast.measured import measurement_file, read_measured
from lm_ablate.training.cost import cost_of, count_parameters
from lm_ablate.training.machine import count_gpus

Range = tuple[float, float]

_CORE_FLOPS = 20e9, 80e9  # The needed FLOPs a second that `bench` has found.
_H100_FLOPS = {"bf16": 989e12, "fp32": 67e12}
_GPU_SHARES, _GPU_SHARES_OF_XL = (0.3, 0.4), (0.15, 0.2)  # Transformer-XL stores its scores.
_GPU_SECONDS_PER_BATCH = 0.005, 0.02  # A small model waits for its kernels to be launched.
_BYTES_PER_PARAMETER = 20  # Itself, its gradient, two moments, and the start-up check's gradient.
_LIBRARY_BYTES = 5e8

_ON_A_GPU = "an H100 reaches {:.0%} to {:.0%} of its peak, or {:.0%} to {:.0%} on Transformer-XL"
ASSUMPTIONS = {
    False: "a CPU core does {:.0f} to {:.0f} GFLOP/s".format(*(each / 1e9 for each in _CORE_FLOPS)),
    True: _ON_A_GPU.format(*_GPU_SHARES, *_GPU_SHARES_OF_XL),
}


class Demand(NamedTuple):
    """Of one pre-training run."""

    seconds: Range  # Added up over its devices.
    peak_bytes: float  # On each.
    measured_on: str | None


def uses_gpu(study: Study, arm: Arm) -> bool:
    if (accelerator := arm.settings["trainer.accelerator"]) != "auto":
        return accelerator == "gpu"
    return study.launcher_settings["launcher"] == "slurm" or _has_gpu()


@cache
def _has_gpu() -> bool:
    return count_gpus() > 0


def micro_batches(arm: Arm) -> tuple[int, int]:
    """How many a device has in a step, and the rows of each."""
    settings = arm.settings
    rows = settings["train.batch"] // (settings["trainer.devices"] * settings["trainer.nodes"])
    count = accumulation_for(rows, settings["trainer.micro_batch"])
    return count, rows // count


def demand_of(study: Study, arm: Arm, model: Objective, tokens: int) -> Demand:
    if measured := read_measured(measurement_file(study, arm)):
        total = tokens * measured.seconds_per_token
        return Demand((total, total), measured.peak_bytes, measured.device)
    cost, at_once = cost_of(model), micro_batches(arm)[1] * model.layout.length
    is_gpu, kept = uses_gpu(study, arm), cost.kept_bytes * at_once
    kept /= 2 if is_gpu and arm.settings["trainer.precision"] == "bf16" else 1
    kept /= max(len(model.backbone.layers) / 2, 1) if arm.settings["trainer.recompute"] else 1
    peak = _LIBRARY_BYTES + _BYTES_PER_PARAMETER * count_parameters(model) + kept
    seconds = assumed_seconds(study, arm, model, tokens * cost.flops, tokens / at_once)
    return Demand(seconds, peak, None)


def assumed_seconds(
    study: Study, arm: Arm, model: Objective, flops: float, batches: float
) -> Range:
    if not uses_gpu(study, arm):
        slow, fast = (arm.settings["trainer.threads"] * rate for rate in _CORE_FLOPS)
        return flops / fast, flops / slow
    shares = _GPU_SHARES_OF_XL if isinstance(model.backbone, TransformerXL) else _GPU_SHARES
    slow, fast = (share * _H100_FLOPS[arm.settings["trainer.precision"]] for share in shares)
    least, most = (batches * each for each in _GPU_SECONDS_PER_BATCH)
    return max(flops / fast, least), max(flops / slow, most)
