# @package _global_
# For one GPU. These are customary values for a model of this size; they have never been run.
tokenizer: {vocab_size: 16000, lowercase: true, sample_chars: 100000000}
backbone: {width: 384, layers: 6, heads: 6, mem_len: 192, dropout: 0.1, init: small}
data: {length: 256}
train: {tokens: 1000000000, batch: 128, rate: 7.0e-4, warmup: 0.05, beta2: 0.98}
trainer: {precision: bf16, workers: 2, validations: 20, validation_tokens: 200000}
finetune: {length: 256, batch: 32, epochs: 3, rate: 1.0e-4}
evals:
  heldout: {tokens: 1000000}
  cloze: {passages: 20000, length: 128}
  likelihood: {bytes: 1000000}
  context: {targets: 10000}
  sst2: {length: 128}
  mnli: {length: 128}
