"""The shapes that are timed, and our model and data for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from lm_ablate.backbones.vanilla import VanillaTransformer
from lm_ablate.backbones.xl import TransformerXL
from lm_ablate.objectives.autoregressive import AutoregressiveLM
from lm_ablate.objectives.base import Objective
from lm_ablate.objectives.masked import MaskedLM
from lm_ablate.objectives.permutation import PermutationLM
from lm_ablate.text.datamodule import CorpusDataModule
from lm_ablate.text.store import TokenStore, build_store
from lm_ablate.text.tokenizers.base import WORD_MARK, UntrainedTokenizer

DROPOUT, K, RATE = 0.1, 6, 1e-4
_SPECIALS, _SENTENCE, _SENTENCES = 5, 24, 100


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    length: int
    batch: int
    vocabulary: int
    memory: int
    rounds: int  # Timed turns of each side, and
    steps: int  # steps in a turn, on a CPU.


SHAPES = {
    "narrow": Shape(4, 128, 2, 128, 16, 4096, 64, rounds=11, steps=4),
    "base": Shape(12, 768, 12, 512, 2, 32_000, 256, rounds=3, steps=1),
}


@dataclass(frozen=True)
class Case:
    shape: Shape
    objective: str
    folder: Path  # Holds the token store.
    threads: int = 1
    gpu: bool = False

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", 0) if self.gpu else torch.device("cpu")

    @property
    def precision(self) -> str:
        return "bf16" if self.gpu else "fp32"


def our_model(case: Case) -> Objective:
    """XLNet's row 4 without reversal, BERT without NSP, and GPT-2: what the peers compute."""
    shape = case.shape
    size = (shape.vocabulary, shape.width, shape.layers, shape.heads)
    if case.objective == "plm":
        xl = TransformerXL(*size, dropout=DROPOUT, init="paper", mem_len=shape.memory)
        return PermutationLM(xl, K, spans=True)
    variant = "bert" if case.objective == "mlm" else "gpt2"
    vanilla = VanillaTransformer(
        *size, dropout=DROPOUT, init="paper", variant=variant, max_length=shape.length
    )
    if case.objective == "mlm":
        return MaskedLM(vanilla, 1 / K, head_transform=True)
    return AutoregressiveLM(vanilla)


def our_data(case: Case) -> CorpusDataModule:
    layout = {
        "plm": {"segments": 2, "overlap": True},
        "mlm": {"segments": 2, "cls": "first"},
        "ar": {},
    }[case.objective]
    store = TokenStore(case.folder, _Numbers(case.shape.vocabulary))
    return CorpusDataModule(store, batch=case.shape.batch, length=case.shape.length, **layout)  # type: ignore[arg-type]


def write_random_text(shape: Shape, folder: Path, tokens: int) -> None:
    count = tokens // (_SENTENCE * _SENTENCES) + 100
    documents = ([str(n * _SENTENCES + s) for s in range(_SENTENCES)] for n in range(count))
    build_store(documents, _Numbers(shape.vocabulary), folder)


class _Numbers(UntrainedTokenizer):
    """Reads a number as the seed of a random sentence. Two pieces in three start a word."""

    def encode_batch(self, texts: Sequence[str]) -> list[NDArray[np.int32]]:
        rng = np.random.default_rng(int(texts[0]))
        return list(rng.integers(_SPECIALS, self.vocab_size, (len(texts), _SENTENCE), np.int32))

    def pieces(self) -> list[str]:
        return [WORD_MARK * bool(number % 3) + "a" for number in range(self.vocab_size)]
