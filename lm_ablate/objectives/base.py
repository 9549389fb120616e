"""The base of all pre-training objectives."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lm_ablate.backbones.base import Backbone, Problem, States
from lm_ablate.backbones.losses import collecting_losses, with_added_losses
from lm_ablate.errors import InputError
from lm_ablate.kernels.choice import is_plain
from lm_ablate.objectives.learner import Learner, MeanLoss
from lm_ablate.objectives.parts.heads import NextSentenceHead, TokenHead
from lm_ablate.objectives.parts.memory import LaneMemory
from lm_ablate.objectives.parts.targets import TargetPicker
from lm_ablate.objectives.scoring.loglikelihood import loglikelihood
from lm_ablate.objectives.scoring.passages import LAST_CLS_SEGMENT
from lm_ablate.optimizers.optimization import Optimization
from lm_ablate.rebuildable import Rebuildable
from lm_ablate.text.lanes import Lanes
from lm_ablate.text.layout import Layout
from lm_ablate.text.store import smoothed_log_probabilities
from lm_ablate.text.tokenizers.interface import RawIdTokenizer, Tokenizer
from lm_ablate.text.window import Window

_MIN_CONTINUATIONS = 0.15  # Ordinary text gives 0.3 to 0.5, by the length of the window.
_ROWS_TO_SAMPLE = 256
_WINDOWS_AT_ONCE = 32

Poser = Callable[[Window], Problem]


class Objective(Rebuildable, Learner):
    """Turns windows of text into problems for any backbone, and learns to solve them.

    A subclass defines `pose`, and `hide` if it is to be scored on zero-shot probes.

    Args:
        head_transform: Puts BERT's dense layer, activation and norm before the output embedding.
        next_sentence: Adds BERT's next-sentence prediction loss. It needs `data.segments=2`.
        optimization: The optimiser and its learning-rate schedule. A study sets it from `train`.
        head_bias: Whether the output layer has a bias. Llama's has none.
    """

    tokenizer: Tokenizer
    picker: TargetPicker  # If it uses one.
    sees_both_sides = True  # Whether a prediction sees text on both sides of its token.
    reads_both_sides = True  # Whether fine-tuning attends both ways.
    is_language_model = True  # Word vectors are not: they have no context to leak or to show.
    has_heldout_loss = True
    follows_run_length = False  # Whether training depends on the run's length, so no trunk fits.
    hides_in_turn = False  # Says that `hide` gives the chain rule, where its masks cannot show it.
    special_tokens: Sequence[str] = ()  # Names of its own. Their ids are `special_ids`.
    mask_id: int | None = None  # For training on token ids, without a tokenizer.
    unused_settings: ClassVar[tuple[str, ...]] = ()  # Inherited arguments that do nothing here.

    def __init__(
        self,
        backbone: Backbone,
        *,
        head_transform: bool = False,
        next_sentence: bool = False,
        optimization: Optimization | None = None,
        head_bias: bool = True,
    ) -> None:
        super().__init__(optimization)
        self.backbone = backbone
        if self.special_tokens:
            self.special_ids = [backbone.token_named(name) for name in self.special_tokens]
        self.head = TokenHead.over(backbone, head_transform, head_bias)
        self.next_sentence = NextSentenceHead(backbone.width) if next_sentence else None
        self.task_head: nn.Module | None = None  # Comes with an imported, fine-tuned model.
        self.is_published = False  # Whether its weights were first trained by another program.
        self.layout = Layout()
        self.memory = LaneMemory()
        self._validation_memory = LaneMemory()
        self._compiled: dict[str, Any] = {}
        self._longest_bare_window = 0

    def pose(self, window: Window) -> Problem:
        """The training problem. It runs on the CPU. Draw all randomness from `window.random`."""
        raise NotImplementedError

    def hide(self, window: Window, hidden: Tensor) -> Problem:
        """Ask for the tokens where `hidden` is true, from all the context this objective can use.

        Their losses must add up to a valid joint loss: if one hidden token may see another,
        that one must not see it in turn.
        """
        raise InputError(f"{type(self).__name__} defines no `hide`, which zero-shot evals need.")

    @property
    def can_hide(self) -> bool:
        return type(self).hide is not Objective.hide

    @property
    def likelihood(self) -> str:
        """What its loss on a whole text is: "exact", a "bound" or a "pseudo"-likelihood."""
        return "pseudo" if self.sees_both_sides else "exact"

    @property
    def extra_positions(self) -> int:
        """How many more positions than its window a problem may need."""
        return len(self.special_tokens)

    def posers(self) -> list[tuple[float, Poser]]:
        """Each kind of problem that training meets, with its fraction of the steps."""
        return [(1.0, self.pose)]

    def check(self, layout: Layout) -> None:
        """Refuse a layout that this objective cannot learn from."""
        if self.next_sentence is not None and layout.segments != 2:
            raise InputError("targets.next_sentence needs two segments. Set data.segments=2.")
        if layout.mask_documents and not self.backbone.takes_documents:
            raise InputError(
                f"data.mask_documents needs a backbone that can keep documents apart, and "
                f"{type(self.backbone).__name__} does not say `takes_documents`."
            )

    def require_solvable(self, problem: Problem) -> None:
        self.backbone.require_solvable(problem)
        if problem.positions is not None and not self.backbone.takes_positions:
            raise InputError(
                f"{type(self).__name__} sets its tokens' positions, and "
                f"{type(self.backbone).__name__} does not say `takes_positions`."
            )
        if problem.span > (room := self.backbone.longest_input() or problem.span):
            raise InputError(
                f"{type(self).__name__} poses a problem of {problem.span} positions, and the "
                f"backbone has {room}. Give the class `extra_positions`: the most that a problem "
                "needs beyond its window."
            )

    def row_losses(self, problem: Problem, states: States) -> dict[str, Tensor]:
        """Each term as a (batch,) sum over targets. `tokens` is what `heldout` reports."""
        assert problem.labels is not None and problem.weights is not None
        losses = self.head.losses(
            states.read, self.output_embedding, problem.labels, problem.weights
        )
        return {"tokens": losses} | self.next_sentence_losses(problem, states)

    def next_sentence_losses(self, problem: Problem, states: States) -> dict[str, Tensor]:
        if self.next_sentence is None or states.pooled is None:
            return {}
        assert problem.is_next is not None and problem.weights is not None
        # All terms are divided by the number of targets, which leaves this one its mean.
        per_row = self.next_sentence.losses(states.pooled, problem.is_next)
        return {"next_sentence": per_row * problem.weights.sum(1)}

    def unseen_flops(self, problem: Problem) -> float:
        """A forward pass's FLOPs in dot products that are not written as matrix multiplications."""
        return 0.0

    @property
    def output_embedding(self) -> Tensor:
        return self.backbone.output_embedding

    def logits(self, states: Tensor) -> Tensor:
        return self.head(states, self.output_embedding)

    def forward(self, problem: Problem, memory: LaneMemory | None = None) -> States:
        """The states that the problem asks for. Reads `memory` and moves it on by one step."""
        earlier = memory.before(problem) if memory else None
        # Memory grows over the first steps of a pass, and each length would be compiled anew.
        is_steady = self.backbone.remembered_length(earlier) == self.backbone.memory_length
        backbone = self._compiled_or_eager("backbone") if is_steady else self.backbone
        states: States = backbone(problem, earlier)
        if memory:
            memory.keep(problem, states.memory)
        return states

    def reading(self, tokens: Tensor, segments: Tensor | None, padding: Tensor | None) -> Problem:
        """How fine-tuning shows a text: the content stream alone, with no memory."""
        return Problem(tokens, segments=segments, padding=padding)

    def encoder(self) -> Backbone:
        """What fine-tuning copies, and gives the problems of `reading`."""
        return self.backbone

    def encode(
        self, tokens: Tensor, segments: Tensor | None = None, padding: Tensor | None = None
    ) -> Tensor:
        """(batch, length, width) states, as fine-tuning sees them. `padding` is true at pads."""
        return self.encoder()(self.reading(tokens, segments, padding), None).read

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> Tensor:
        """(texts, width) on the CPU: the mean of each text's last states, without dropout."""
        was_training = self.training
        try:
            return _mean_states(self.eval(), [texts] if isinstance(texts, str) else list(texts))
        finally:
            self.train(was_training)

    def loglikelihood(self, pairs: Iterable[tuple[str, str]]) -> list[float]:
        """For each (context, continuation), the continuation's log-probability, in nats."""
        return loglikelihood(self, pairs)

    @property
    def cls_first(self) -> bool:
        """Whether fine-tuning puts CLS before the text, or else after it."""
        return self.layout.cls == "first"

    def untrained_copy(self, **backbone_changes: Any) -> Self:
        """A new, untrained model from the same settings."""
        backbone = type(self.backbone)(**self.backbone.settings | backbone_changes)
        return type(self)(backbone, **self.settings)

    def adopt(self, tokenizer: Tokenizer, layout: Layout) -> None:
        """Take on the tokenizer and the layout of its training text, if they fit."""
        if tokenizer.vocab_size > self.backbone.vocab_size:
            raise InputError(
                f"The tokenizer has {tokenizer.vocab_size} pieces, but the backbone's vocab_size "
                f"is {self.backbone.vocab_size}."
            )
        self.check(layout)
        self.backbone.train_on_length(layout.length + self.extra_positions)
        self.attach(tokenizer, layout)

    def attach(self, tokenizer: Tokenizer, layout: Layout) -> None:
        """The part of `adopt` that a loaded model needs again."""
        self.tokenizer, self.layout = tokenizer, layout

    def prepare_for(self, lanes: Lanes) -> None:
        """Get ready to train on these lanes. A trainer with a `CorpusDataModule` calls it."""
        store = lanes.split.store
        self.adopt(store.tokenizer, lanes.layout)
        self.seed = lanes.seed
        if hasattr(self, "picker"):
            self.picker.check(store)
        if self.next_sentence is not None:
            _check_continuations(lanes)
        bias = self.head.bias
        if self.backbone.init != "paper" and bias.requires_grad and not bias.any():
            unigram = torch.from_numpy(smoothed_log_probabilities(lanes.counts))
            bias.data.fill_(unigram.min())[: len(unigram)] = unigram

    def start_training(self, lanes: Lanes, steps: int) -> None:
        """Preparation that takes too long for a check. It may be called more than once."""

    def setup(self, stage: str) -> None:
        if lanes := getattr(getattr(self.trainer, "datamodule", None), "lanes", None):
            self.prepare_for(lanes)
            self._steps_per_pass: int = lanes.steps_per_pass
            if stage == "fit":
                self.start_training(lanes, self.total_steps())

    def on_train_start(self) -> None:
        if self.is_logged_by_study:
            return
        settings = {"objective": self.settings, "backbone": self.backbone.settings}
        settings |= {"data": vars(self.layout), "train": vars(self.optimization)}
        flat = {f"{part}.{k}": v for part, own in settings.items() for k, v in own.items()}
        scalars = {k: v for k, v in flat.items() if isinstance(v, str | int | float)}
        for logger in self.loggers:
            logger.log_hyperparams(scalars)

    def problem_for(self, window: Window, pose: Poser | None = None) -> Problem:
        """`pose`, and the read of CLS that next-sentence prediction adds to any objective."""
        problem = (pose or self.pose)(window)
        if window.documents is not None and problem.documents is None:
            raise InputError(
                f"data.mask_documents has no effect on {type(self).__name__}'s problems. Build "
                "them with `make_problem`, or give them `window.documents`."
            )
        if self.next_sentence is not None and window.cls is not None:
            problem.pooled = problem.place_of(window.cls)
        return problem

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if (window := _as_window(batch)) is None:
            return batch
        return self._problem_for_bare(window) if window.is_bare else self.problem_for(window)

    def _problem_for_bare(self, window: Window) -> Problem:
        """What `prepare_for` and the lanes do, for the ids of a user's own loader."""
        size = self.backbone.vocab_size
        if not 0 <= int(window.tokens.min()) <= int(window.tokens.max()) < size:
            raise InputError(f"The batch has token ids outside the backbone's 0 to {size - 1}.")
        guesses_mask_id = not hasattr(self, "tokenizer") and self.mask_id is None
        if window.length > self._longest_bare_window and (
            self.training or not hasattr(self, "tokenizer")
        ):
            self._longest_bare_window = window.length
            tokenizer = getattr(self, "tokenizer", None) or RawIdTokenizer(size, self.mask_id)
            self.adopt(tokenizer, replace(self.layout, length=window.length))
        if self.training and self._trainer is not None and not window.step:
            step, lane = self.steps_done, self.micro_batch_index() * window.batch
            window = replace(window, step=step, first_lane=lane, progress=self.progress_at(step))
        problem, mask = self.problem_for(window), self.tokenizer.specials.mask
        if guesses_mask_id and (problem.tokens == mask).sum() > (window.tokens == mask).sum():
            warnings.warn(
                f"The model has no tokenizer, so id {mask} stands for MASK, as in ours. Set "
                "`model.mask_id` if yours is another.",
                stacklevel=1,
            )
        return problem

    def summed_losses(self, batch: Problem) -> tuple[dict[str, Tensor], Tensor]:
        assert batch.weights is not None
        with collecting_losses(batch.padding, batch.weights) as added:
            terms = self._compiled_or_eager("row_losses")(batch, self(batch, self.memory))
        sums = {name: rows.sum() for name, rows in terms.items()}
        return with_added_losses(sums, added), batch.weights.sum()

    def training_step(self, batch: Problem, batch_idx: int) -> Tensor:
        idle = (0 * each.sum() for each in self.idle_parameters(batch))
        return sum(idle, super().training_step(batch, batch_idx))

    def idle_parameters(self, problem: Problem) -> list[nn.Parameter]:
        return self.backbone.idle_parameters(problem)

    def tokens_in(self, batch: Problem) -> int:
        return batch.tokens.numel()

    def trial_loss(self, batch: Problem) -> Tensor:
        real, self.memory = self.memory, LaneMemory()
        try:
            return super().trial_loss(self.fill_memory(batch))
        finally:
            self.memory = real

    def fill_memory(self, problem: Problem) -> Problem:
        """Read one window over and over until `memory` is full. Returns it as the next step."""
        problem = replace(problem, continues=False)
        with torch.no_grad():
            for _ in range(math.ceil(self.backbone.memory_length / max(problem.reuse, 1))):
                self.summed_losses(problem)
                problem = replace(problem, step=problem.step + 1, continues=True)
        return problem

    def compile_steps(self, is_wanted: bool = True) -> bool:
        self._compiled = {}
        if is_wanted:
            self._compiled["backbone"] = torch.compile(self.backbone.forward)
            self._compiled["row_losses"] = torch.compile(self.row_losses)
        return is_wanted

    def _compiled_or_eager(self, name: str) -> Any:
        is_step = self.training and torch.is_grad_enabled() and not is_plain()
        return self._compiled[name] if is_step and self._compiled else getattr(self, name)

    def on_validation_epoch_start(self) -> None:
        self._validation_memory = LaneMemory()
        self._validation_loss = MeanLoss().to(self.device)

    def validation_step(self, batch: Problem, batch_idx: int) -> None:
        assert batch.weights is not None
        losses = self.row_losses(batch, self(batch, self._validation_memory))["tokens"]
        self._validation_loss.update(losses.sum(), batch.weights.sum())

    def on_validation_epoch_end(self) -> None:
        loss = self._validation_loss.compute()
        self.log("loss/validation", loss, prog_bar=True, rank_zero_only=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["memory"] = self.memory.state()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.memory.restore(checkpoint["memory"])

    def total_steps(self) -> int:
        if self.optimization.steps or self.trainer.max_steps > 0:
            return super().total_steps()
        epochs = self.trainer.max_epochs or 0
        return max(epochs, 0) * getattr(self, "_steps_per_pass", 0) or super().total_steps()


def _check_continuations(lanes: Lanes) -> None:
    """Refuse a corpus on which next-sentence prediction would have one label only."""
    rows = range(min(lanes.batch, _ROWS_TO_SAMPLE))
    windows = [lanes.window(step, rows) for step in range(_ROWS_TO_SAMPLE // len(rows))]
    is_next = torch.cat([window.is_next for window in windows if window.is_next is not None])
    fraction = float(is_next.float().mean())
    if fraction < _MIN_CONTINUATIONS:
        raise InputError(
            f"targets.next_sentence: only {fraction:.0%} of segment pairs are true continuations, "
            "because few windows hold two sentences of one document. If each sentence stands "
            "alone in the files, set corpus.documents=file; else raise data.length."
        )
    if len(lanes.split.documents) < 2:
        raise InputError("targets.next_sentence needs more than one document to train on.")


def _as_window(batch: Any) -> Window | None:
    """From a user's own loader: ids alone, in a tuple, or as transformers' collators give them."""
    present = None
    if isinstance(batch, Mapping) and "input_ids" in batch:
        batch, present = batch["input_ids"], batch.get("attention_mask")
    elif isinstance(batch, list | tuple) and len(batch) == 1:
        (batch,) = batch
    if not isinstance(batch, Tensor):
        return batch if isinstance(batch, Window) else None
    if batch.ndim != 2 or batch.is_floating_point():
        raise InputError(
            f"A batch must be (rows, length) token ids, not {batch.dtype} of {tuple(batch.shape)}."
        )
    window = Window.of(batch.long().cpu())
    if present is None or present.all():
        return window
    if not present.any(1).all():
        raise InputError("A row of the batch is all padding.")
    return replace(window, special=present.cpu() == 0, padding=present.cpu() == 0)


def _mean_states(model: Objective, texts: list[str]) -> Tensor:
    """A text that is longer than a window is read in equal parts, so that none of it is lost."""
    specials, is_framed = model.tokenizer.specials, model.layout.segments == 2
    before, after = [], []
    if is_framed and model.cls_first:
        before, after = [specials.cls], [specials.sep]
    elif is_framed:
        after = [specials.sep, specials.cls]
    before += model.tokenizer.opening
    length = min(model.layout.length, model.backbone.longest_input() or model.layout.length)
    parts: list[tuple[int, list[int]]] = []
    for number, ids in enumerate(model.tokenizer.encode_batch(texts)):
        if not len(ids):
            raise InputError(f"Text {number} has no tokens to embed: {texts[number]!r}.")
        count = math.ceil(len(ids) / (length - len(before) - len(after)))
        parts += [(number, part.tolist()) for part in np.array_split(ids, count)]
    parts.sort(key=lambda part: len(part[1]))

    encoder = model.encoder()
    sums, sizes = torch.zeros(len(texts), encoder.width), torch.zeros(len(texts), 1)
    for first in range(0, len(parts), _WINDOWS_AT_ONCE):
        some = parts[first : first + _WINDOWS_AT_ONCE]
        rows = [torch.tensor([*before, *part, *after]) for _, part in some]
        tokens = pad_sequence(rows, True, specials.pad)
        places, lengths = torch.arange(tokens.shape[1]), torch.tensor([[len(r)] for r in rows])
        segments = None
        if is_framed and not model.cls_first:
            segments = torch.where(places == lengths - 1, LAST_CLS_SEGMENT, 0)
        problem = model.reading(tokens, segments, places >= lengths)
        states = encoder(problem.to(model.device), None).read.float().cpu()
        for (number, part), row in zip(some, states, strict=True):
            sums[number] += row[len(before) : len(before) + len(part)].sum(0)
            sizes[number] += len(part)
    return sums / sizes
