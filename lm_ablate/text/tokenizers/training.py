"""Training a tokenizer on a sample of a corpus."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle
from typing import Annotated, Any, Literal

import sentencepiece
from annotated_types import Interval

from lm_ablate.errors import InputError
from lm_ablate.settings import Count, checked
from lm_ablate.text.reading.chunks import Documents, sample_sentences
from lm_ablate.text.reading.corpus import TextFormat
from lm_ablate.text.reading.sentences import MAX_SENTENCE_CHARS
from lm_ablate.text.tokenizers.interface import Tokenizer
from lm_ablate.text.tokenizers.sentence_piece import (
    SentencePieceTokenizer,
    WhitespaceKeepingTokenizer,
    commonest_runs,
)
from lm_ablate.text.tokenizers.words import WordTokenizer
from lm_ablate.text.units import folded

_RESERVED = 256 + 6  # A piece for each byte, the specials and `<unk>`.
_MAX_CHARACTER_FRACTION = 0.75  # Of the other pieces, at most so many are single characters.
_MAX_RUN_FRACTION, _MAX_RUNS = 1 / 16, 64  # And at most so many are runs of white space.
_NON_JOINER = "\u200c"


@checked("tokenizer")
@dataclass(kw_only=True)
class TokenizerTraining:
    """How a tokenizer is trained on the corpus.

    Args:
        vocab_size: The number of tokens in the vocabulary, special tokens included. A small corpus
            may yield fewer.
        algorithm: `unigram` and `bpe` are SentencePiece's algorithms. They spell a character that
            has no token in bytes, so no text is unknown. `word` makes a token of each of the most
            frequent words and punctuation marks, and `<unk>` of any other. It cuts Chinese into
            words with jieba.
        lowercase: Whether text is folded to lower case. It is always normalised to NFKC.
        sample_chars: The number of characters that the tokenizer is trained on. Sentences are
            chosen by their hash from the whole corpus, held-out parts included.
    """

    vocab_size: Annotated[int, Interval(ge=320, le=4_194_304)] = 4096
    algorithm: Literal["unigram", "bpe", "word"] = "unigram"
    lowercase: bool = True
    sample_chars: Count = 4_000_000


def train_tokenizer(
    documents: Documents,
    *,
    workers: int = 1,
    whitespace: str = TextFormat.whitespace,
    others: Sequence[Documents] = (),
    **training: Any,
) -> Tokenizer:
    """Takes the settings of `TokenizerTraining`.

    A small corpus may yield fewer pieces than `vocab_size`, so size models from the result.
    `others` are further corpora. Each weighs the same, whatever its size.
    """
    settings = TokenizerTraining(**training)
    vocab_size, algorithm, lowercase = settings.vocab_size, settings.algorithm, settings.lowercase
    samples = _equal_samples([documents, *others], settings.sample_chars, workers)
    sample = list(chain.from_iterable(samples))
    if not any(character.isalnum() for sentence in sample for character in sentence):
        raise InputError("The corpus has no letters or digits to train a tokenizer on.")
    if algorithm == "word":
        return WordTokenizer.train(sample, vocab_size, lowercase)
    if whitespace == "collapse":
        return SentencePieceTokenizer(_train_pieces(samples, vocab_size, algorithm, lowercase))
    max_runs = min(int((vocab_size - _RESERVED) * _MAX_RUN_FRACTION), _MAX_RUNS)
    runs = commonest_runs(sample, max_runs)
    samples = [[" ".join(sentence.split()) for sentence in each] for each in samples]
    model = _train_pieces(samples, vocab_size - len(runs), algorithm, lowercase)
    return WhitespaceKeepingTokenizer.from_trained(model, runs)


def _train_pieces(
    samples: list[list[str]], vocab_size: int, algorithm: str, lowercase: bool
) -> bytes:
    written = ["\n".join(sample) for sample in samples]
    rules = _normalization_options("\n".join(written), lowercase)
    texts = [folded(text, lowercase) for text in written]
    # A Chinese corpus gets no more than its own part of the room for characters.
    room = int((vocab_size - _RESERVED) * _MAX_CHARACTER_FRACTION) // len(texts)
    sample = _without_rare_characters(
        "\n".join(texts), sum(min(len(set(text)), room) for text in texts)
    )
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sample),
        model_writer=model,
        model_type=algorithm,
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        **rules,
        byte_fallback=True,
        max_sentence_length=32 * MAX_SENTENCE_CHARS,  # Bytes. Longer lines would be skipped.
        pad_id=0,
        unk_id=1,
        bos_id=-1,
        eos_id=-1,
        control_symbols=["<mask>", "<cls>", "<sep>", "<eod>"],
        num_threads=1,  # Unigram ids depend on the number of threads.
        minloglevel=2,
    )
    return model.getvalue()


def _equal_samples(corpora: Sequence[Documents], chars: int, workers: int) -> list[list[str]]:
    """Equally many characters of each corpus. One that is too small for that is repeated."""
    samples = [sample_sentences(each, max(chars // len(corpora), 1), workers) for each in corpora]
    largest = max(sum(map(len, sample)) for sample in samples)
    return [list(_repeated(sample, largest)) for sample in sorted(samples)]


def _repeated(sample: list[str], chars: int) -> Iterator[str]:
    for sentence in cycle(sample):
        if chars <= 0:
            return
        yield sentence
        chars -= len(sentence)


def _normalization_options(sample: str, lowercase: bool) -> dict[str, Any]:
    """For the trainer. SentencePiece's own rules leave İ a capital, and cut words at a non-joiner.

    Compiling corrected rules takes a second, so that is done only for a text that needs them.
    """
    name = "nmt_nfkc_cf" if lowercase else "nmt_nfkc"
    sample = folded(sample, lowercase=False)
    if _NON_JOINER not in sample and not (lowercase and "İ" in sample):
        return {"normalization_rule_name": name}
    sentencepiece.set_min_log_level(2)
    usual = sentencepiece.SentencePieceNormalizer(rule_name=name)
    rules = {old: new for old, new in usual.Decompile() if old != _NON_JOINER}
    if lowercase:
        rules = {old: new.replace("İ", "i") for old, new in rules.items()} | {"İ": "i"}
    normalizer = sentencepiece.SentencePieceNormalizer(
        norm_map=list(rules.items()),
        add_dummy_prefix=True,
        escape_whitespaces=True,
        remove_extra_whitespaces=True,
    )
    return {"normalizer": normalizer}


def _without_rare_characters(text: str, keep: int) -> list[str]:
    """Chinese has more characters than a small vocabulary has room for; bytes spell the rest."""
    rare = [character for character, _ in Counter(text).most_common()[keep:] if character != "\n"]
    return text.translate(dict.fromkeys(map(ord, rare), " ")).split("\n")
