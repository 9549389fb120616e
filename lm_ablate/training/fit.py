"""The one training loop: Lightning's, made to stop and go on without a trace.

Lightning's own checkpoints count micro-batches, so they cannot resume on another number of
devices. Here a resumed run is a new `Trainer` for the steps that are left.
"""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningDataModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from lm_ablate.backbones.base import Backbone
from lm_ablate.kernels.choice import plain_path
from lm_ablate.objectives.base import Objective
from lm_ablate.objectives.learner import Learner
from lm_ablate.text.datamodule import CorpusDataModule, share_rows
from lm_ablate.training.acceleration import checked_path
from lm_ablate.training.checkpoints import latest_checkpoint, save_checkpoint
from lm_ablate.training.cost import cost_of, needed_flops
from lm_ablate.training.journal import Diverged, Journal
from lm_ablate.training.machine import matmul_rate
from lm_ablate.training.stopping import Stopped, StopRequest, deferred_stop

_GPU_STEPS_BETWEEN_POLLS = 10  # Ranks agree through the device, which stalls its queue.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runner:
    """Where and how a run executes. All ranks are started by the launcher, never by Lightning."""

    folder: Path
    gpu: bool = False
    devices: int = 1  # On each node.
    nodes: int = 1
    rank: int = 0
    precision: str = "fp32"
    checkpoint_minutes: float = 10
    keep_optimizer: bool = False
    kernels: str = "auto"
    recompute: bool = False

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.rank % self.devices) if self.gpu else torch.device("cpu")


@dataclass(frozen=True)
class Schedule:
    steps: int
    accumulation: int = 1
    tokens_per_step: int = 1  # TensorBoard's axis.
    tag_prefix: str = ""
    points: int = 100  # On the training curve.
    # Called on every rank. Its "validation" is better when lower, and the rest is for the log.
    validate: Callable[[], dict[str, float]] | None = None
    validations: int = 0
    prune_against: Sequence[Sequence[float]] = ()  # Validation curves of completed trials.
    milestones: Mapping[int, Callable[[], None]] = field(default_factory=dict)  # Run on rank 0.


@dataclass(frozen=True)
class History:
    curve: list[dict[str, float]]
    predicted: float
    seconds: float
    pruned: bool = False
    speed: dict[str, float] = field(default_factory=dict)  # Since the last resume.


def fit(module: Learner, data: Any, schedule: Schedule, runner: Runner) -> History:
    """Train to the last step, from the latest checkpoint if there is one.

    Raises `Stopped` after a signal, once the state is saved, and `Diverged` on a NaN.
    """
    if not schedule.steps:
        return History([], 0.0, 0.0)
    with deferred_stop() as request:
        keeper = _Keeper(module, schedule, runner, request)
        trainer = Trainer(
            accelerator="cuda" if runner.gpu else "cpu",
            devices=runner.devices,
            num_nodes=runner.nodes,
            # Which parameters a step uses depends on the objective and the layout.
            strategy=DDPStrategy(find_unused_parameters=True) if runner.ranks > 1 else "auto",
            precision="bf16-mixed" if runner.precision == "bf16" else "32-true",
            plugins=[LightningEnvironment()],
            max_steps=schedule.steps - module.steps_done,
            max_epochs=-1,
            accumulate_grad_batches=schedule.accumulation,
            callbacks=[keeper],
            limit_val_batches=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
        )
        loaders = "datamodule" if isinstance(data, LightningDataModule) else "train_dataloaders"
        try:
            if module.steps_done < schedule.steps:
                with _made_ready(module, data, schedule, runner, keeper.journal):
                    trainer.fit(module, **{loaders: data})
        finally:
            keeper.journal.close()
    if number := keeper.stop_signal:
        raise Stopped(number)
    if not all(parameter.isfinite().all() for parameter in module.parameters()):
        raise Diverged("the last step left weights that are NaN or infinite")
    module.eval()
    journal = keeper.journal
    return History(journal.curve, journal.predicted, journal.seconds, keeper.pruned, journal.speed)


@contextmanager
def _made_ready(
    module: Learner, data: Any, schedule: Schedule, runner: Runner, journal: Journal
) -> Iterator[None]:
    device = runner.device
    if runner.gpu:
        torch.cuda.set_device(device)
    if isinstance(module, Objective):
        module.prepare_for(data.lanes)
        module.start_training(data.lanes, module.optimization.steps or schedule.steps)
    module.to(device).train()
    compiles = runner.kernels == "compiled" or (runner.gpu and runner.kernels == "auto")
    batch, parts = _trial_batches(module, data, runner.ranks * schedule.accumulation, compiles)
    if isinstance(module, Objective):
        flops = cost_of(module).flops
    else:  # The first batch stands for all.
        flops = needed_flops(module, batch) / module.tokens_in(batch)
    journal.tokens_at_full_rate = runner.ranks * matmul_rate(device, runner.precision) / flops
    for backbone in module.modules():
        if isinstance(backbone, Backbone):
            backbone.recompute = runner.recompute
    if runner.kernels == "plain":
        with plain_path():
            yield
    else:
        with checked_path(module, batch, parts, runner.precision, compiles):
            yield


def _trial_batches(module: Learner, data: Any, shares: int, whole: bool) -> tuple[Any, list[Any]]:
    """A batch, and the same in parts small enough for the plain path. A compiler needs the
    `whole` of a micro-batch, to meet its real shape; else one row will do."""

    def placed(batch: Any) -> Any:
        batch = module.on_before_batch_transfer(batch, 0)
        return module.transfer_batch_to_device(batch, module.device, 0)

    if not isinstance(data, CorpusDataModule):
        batch = placed(next(iter(data)))
        return batch, [batch]
    rows = share_rows(data.lanes.batch, shares if whole else data.lanes.batch)[-1]
    parts = [placed(data.lanes.window(0, range(row, row + 1))) for row in rows]
    return placed(data.lanes.window(0, rows)), parts


def evenly_spaced(steps: int, count: int) -> set[int]:
    """Up to `count` step numbers that end with the last."""
    return {-(-steps * point // count) for point in range(1, count + 1)}


class _Keeper(Callback):
    """Everything that happens between two optimizer steps."""

    def __init__(
        self, module: Learner, schedule: Schedule, runner: Runner, request: StopRequest
    ) -> None:
        self.module, self.schedule, self.runner, self.request = module, schedule, runner, request
        self.journal = Journal(
            runner.folder,
            schedule.steps,
            schedule.tokens_per_step,
            schedule.tag_prefix,
            writes=runner.rank == 0,
        )
        self.stop_signal = 0
        self.pruned = False
        self._validation_steps = evenly_spaced(schedule.steps, schedule.validations)
        self._point_steps = evenly_spaced(schedule.steps, schedule.points) | self._validation_steps
        self._optimizer_state = None
        if state := latest_checkpoint(runner.folder):
            module.load_state_dict(state["weights"])
            module.on_load_checkpoint(state)
            self.journal.restore(state["journal"])
            self._optimizer_state = state["optimizer"]
            log.info("Resuming at step %d of %d.", module.steps_done, schedule.steps)
        self._step = module.steps_done
        self._saved_at = time.monotonic()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.request.listen()  # Lightning's SIGTERM handler can hang ranks, and exits with 0.
        if self._optimizer_state:
            trainer.optimizers[0].load_state_dict(self._optimizer_state)
            self._optimizer_state = None
        self.journal.start(self._step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.module.steps_done == self._step:
            return  # Still accumulating.
        step = self._step = self.module.steps_done
        self.journal.add(step, self.module.last_step)
        if step in self._point_steps:
            rate = self.module.optimization.rate_at(step - 1, self.schedule.steps)
            validation = self._validate() if step in self._validation_steps else {}
            self.journal.record(step, rate, validation, self.module.tokens_read * self.runner.ranks)
        if step in self.schedule.milestones and self.runner.rank == 0:
            self.schedule.milestones[step]()

        if step == self.schedule.steps:
            if self.runner.keep_optimizer:
                self._save(trainer)
        elif step in self._validation_steps and self._is_hopeless():
            self.pruned = trainer.should_stop = True
        elif not self.runner.gpu or step % _GPU_STEPS_BETWEEN_POLLS == 0:
            self._save_or_stop_if_asked(trainer)

    def _validate(self) -> dict[str, float]:
        assert self.schedule.validate is not None
        self.module.eval()
        value = self.schedule.validate()
        self.module.train()
        return value

    def _is_hopeless(self) -> bool:
        if not self.schedule.prune_against:
            return False
        from lm_ablate.training.pruning import should_prune

        # Every rank holds the same reduced losses, so they decide alike.
        curve = [point["validation"] for point in self.journal.curve if "validation" in point]
        return should_prune(curve, self.schedule.prune_against, self.schedule.validations)

    def _save_or_stop_if_asked(self, trainer: Trainer) -> None:
        is_due = time.monotonic() - self._saved_at >= 60 * self.runner.checkpoint_minutes
        wishes = [int(is_due), self.request.signal_number]
        if self.runner.ranks > 1:
            shared = torch.tensor(wishes, device=self.module.device)
            wishes = trainer.strategy.reduce(shared, reduce_op="max").tolist()
        if any(wishes):
            self._save(trainer)
        if wishes[1]:
            self.stop_signal, trainer.should_stop = wishes[1], True

    def _save(self, trainer: Trainer) -> None:
        self.journal.require_finite(self._step)
        state = {
            "weights": self.module.state_dict(),
            "optimizer": trainer.optimizers[0].state_dict(),
            "journal": self.journal.state(),
        }
        self.module.on_save_checkpoint(state)  # Gathers from all ranks.
        if self.runner.rank == 0:
            self.journal.flush()
            try:
                save_checkpoint(self.runner.folder, self._step, state)
            except (OSError, RuntimeError) as error:  # torch wraps a failed write.
                log.warning("No checkpoint at step %d; the last one stands: %s", self._step, error)
        self._saved_at = time.monotonic()
