# @package _global_
# The size of XLNet's ablation. Its paper gives the shape and little else, so each value that no
# source states for XLNet-Base is marked as assumed, with where it comes from.
corpus:
  heldout: 0.001 # assumed
tokenizer:
  vocab_size: 32000
  algorithm: unigram
  lowercase: false # assumed: the released XLNet is cased
  sample_chars: 500000000 # assumed
backbone:
  width: 768
  layers: 12
  heads: 12
  dropout: 0.1
  init: paper
  mem_len: 384 # assumed: XLNet-Large's. So is the overlap of half a window.
data:
  length: 512
train:
  tokens: 131072000000 # assumed: BERT's million steps, all at length 512
  batch: 256 # assumed: BERT's
  rate: 1.0e-4 # assumed: BERT's
  warmup: 10000 # assumed: BERT's
  final_rate: 0.001
  weight_decay: 0.01
  beta1: 0.9
  beta2: 0.999
  epsilon: 1.0e-6
  clip: 1.0
trainer:
  precision: bf16 # assumed
  devices: 8
  micro_batch: 16
  workers: 2
  checkpoint_minutes: 30
  validations: 100
  validation_tokens: 500000
# All assumed: the ablation searched a grid that it does not state. These are XLNet-Large's
# settings, except for SQuAD's batch, rate and steps, which are in the released script for Base.
finetune: {length: 512, batch: 32, epochs: 3, rate: 2.0e-5, warmup: 0.1, weight_decay: 0.0, micro_batch: 8}
evals:
  race: {steps: 12000, warmup: 1000, micro_batch: 4}
  squad2: {batch: 24, steps: 12000, warmup: 1000, layer_decay: 0.75, stride: 128}
  mnli: {length: 128, batch: 128, rate: 3.0e-5, steps: 10000, warmup: 1000, micro_batch: 64}
  sst2: {length: 128, steps: 10000, warmup: 1000, micro_batch: 32}
  heldout: {tokens: 2000000}
  cloze: {passages: 50000, length: 256}
  likelihood: {bytes: 2000000}
  context: {targets: 20000}
