"""Small corpora and models that many tests share."""

import random
from pathlib import Path

import pytest
import torch

from lm_ablate import RecurrentNetwork, TransformerXL, VanillaTransformer

REPOSITORY = Path(__file__).parent.parent
RESULTS = REPOSITORY / "results"
PUBLISHED = sorted(folder.name for folder in RESULTS.iterdir() if folder.is_dir())
_SHARED_DATA = REPOSITORY.parent / "shared" / "data"

NOUNS = ["cat", "dog", "sailor", "teacher", "river", "garden", "window", "letter", "mountain"]
VERBS = ["sees", "follows", "paints", "remembers", "finds", "describes"]
ADJECTIVES = ["old", "quiet", "green", "little", "enormous", "peculiar"]
MODERN = {"positions": "rope", "norm": "rms", "norm_first": True, "gated": True, "bias": False}
MODERN |= {"activation": "silu", "segments": 0}


def real_data(relative):
    """A path in the real data sets beside the checkout; skips the test if they are absent."""
    path = _SHARED_DATA / relative
    if not path.exists():
        pytest.skip(f"needs the data set {relative}")
    return path


def make_documents(count=60, sentences=30, seed=0):
    """Documents as lists of short English sentences."""
    rng = random.Random(seed)

    def sentence():
        words = [rng.choice(choices) for choices in (ADJECTIVES, NOUNS, VERBS, NOUNS)]
        return "The {} {} {} the {}.".format(*words)

    return [[sentence() for _ in range(sentences)] for _ in range(count)]


def make_backbone(name, vocab_size, width=16, layers=2, heads=2, **settings):
    """With weights large enough that anything visible moves the output well above rounding."""
    torch.manual_seed(0)
    if name in ("rnn", "lstm"):
        backbone = RecurrentNetwork(vocab_size, width, layers, cell=name, **settings)
    else:
        kind = {"vanilla": VanillaTransformer, "xl": TransformerXL}[name]
        backbone = kind(vocab_size, width, layers, heads, **settings)
    with torch.no_grad():
        for parameter in backbone.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return backbone
