"""Training a tokenizer on a sample of a corpus."""

import io
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

import sentencepiece

from lm_ablate.errors import InputError, require_choice
from lm_ablate.text import spelling
from lm_ablate.text.reading.corpus import Corpus
from lm_ablate.text.reading.sentences import MAX_SENTENCE_CHARS
from lm_ablate.text.reading.shards import Documents, in_parallel, shards_of
from lm_ablate.text.tokenizers.base import SentencePieceTokenizer, Tokenizer
from lm_ablate.text.tokenizers.words import WordTokenizer

_RESERVED = 256 + 6  # A piece for each byte, the specials and `<unk>`.
MIN_VOCAB_SIZE = 320
_CHARACTER_SHARE = 0.75  # Of the other pieces, at most these are single characters.


def train_tokenizer(
    documents: Iterable[list[str]],
    vocab_size: int = 4096,
    algorithm: str = "unigram",
    lowercase: bool = True,
    sample_chars: int = 10_000_000,
    workers: int = 1,
    keep_spelling: bool = False,
) -> Tokenizer:
    """A small corpus may yield fewer pieces than `vocab_size`; size models from the result."""
    require_choice("tokenizer.algorithm", algorithm, ("unigram", "bpe", "word"))
    if vocab_size < MIN_VOCAB_SIZE:
        raise InputError(f"tokenizer.vocab_size is {vocab_size}; the least is {MIN_VOCAB_SIZE}.")
    if sample_chars < 1:
        raise InputError(f"tokenizer.sample_chars is {sample_chars}; the least is 1.")
    sample = sample_sentences(documents, sample_chars, workers)
    if not any(character.isalnum() for sentence in sample for character in sentence):
        raise InputError("The corpus has no letters or digits to train a tokenizer on.")
    if algorithm == "word":
        return WordTokenizer.train(sample, vocab_size, lowercase, keep_spelling)
    characters = int((vocab_size - _RESERVED) * _CHARACTER_SHARE)
    rules: dict[str, Any] = {"normalization_rule_name": spelling.rule_name(lowercase)}
    if keep_spelling:
        rules = {"normalizer": spelling.normalizer(lowercase)}
        sample = [spelling.folded(sentence, lowercase) for sentence in sample]
    sample = _without_rare_characters(sample, characters, lowercase)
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
    return SentencePieceTokenizer(model.getvalue())


def sample_sentences(documents: Iterable[list[str]], chars: int, workers: int = 1) -> list[str]:
    """The distinct sentences with the lowest hashes, which the order of files cannot change."""
    kept: set[tuple[int, str]] = set()
    size, ceiling = 0, 2**32
    is_in_files = isinstance(documents, Corpus)
    shards = shards_of(documents) if is_in_files else ([each] for each in documents)
    for ranked in in_parallel(_ranked, ((shard, ceiling) for shard in shards), workers):
        kept.update(ranked)
        size += sum(len(sentence) for _, sentence in ranked)
        if size > 2 * chars:
            lowest = _lowest(kept, chars)
            ceiling = lowest[-1][0] if len(lowest) < len(kept) else ceiling
            kept, size = set(lowest), chars
    return [sentence for _, sentence in _lowest(kept, chars)]


def _ranked(item: tuple[Documents, int]) -> list[tuple[int, str]]:
    documents, ceiling = item
    ranked = ((zlib.crc32(each.encode()), each) for document in documents for each in document)
    return [pair for pair in ranked if pair[0] <= ceiling]


def _lowest(ranked: set[tuple[int, str]], chars: int) -> list[tuple[int, str]]:
    ordered = sorted(ranked)
    for count, (_, sentence) in enumerate(ordered, start=1):
        chars -= len(sentence)
        if chars <= 0:
            return ordered[:count]
    return ordered


def _without_rare_characters(sample: list[str], keep: int, lowercase: bool) -> list[str]:
    """Chinese has more characters than a small vocabulary has room for; bytes spell the rest."""
    text = unicodedata.normalize("NFKC", "\n".join(sample))
    text = text.lower() if lowercase else text
    rare = [character for character, _ in Counter(text).most_common()[keep:] if character != "\n"]
    return text.translate(dict.fromkeys(map(ord, rare), " ")).split("\n")
