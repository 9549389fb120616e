# @package _global_
# Seconds: shows that a study runs. Its scores mean nothing.
tokenizer: {vocab_size: 512, sample_chars: 200000}
backbone: {width: 32, layers: 2, heads: 2, mem_len: 16}
data: {length: 64}
train: {tokens: 20480, batch: 8, rate: 3.0e-3}
trainer: {validations: 2, validation_tokens: 2048}
finetune: {length: 64, batch: 16, epochs: 1, rate: 1.0e-3, train_examples: 256, test_examples: 128}
evals:
  heldout: {tokens: 4096}
  cloze: {passages: 128, length: 32}
  likelihood: {bytes: 2000}
  context: {targets: 64}
  blimp: {test_examples: 134}
  zorro: {test_examples: 138}
  lambada: {test_examples: 128}
  pos: {train_examples: 256, test_examples: 128}
  relations: {train_examples: 256, test_examples: 128}
