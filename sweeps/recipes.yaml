# AdamW and Muon by the classic and the modern backbone, each at its own best rate.
#
#   lm-ablate tune recipes corpus.path=text/
#   lm-ablate run recipes corpus.path=text/
base:
  scale: tiny
  objective: mlm
  backbone.init: copying # Under `small`, the higher rates leave some runs at the unigram loss.
  train: {tokens: 1M, batch: 16}
seeds: 3
evals: [cloze]

grid:
  train.optimizer: [adamw, muon]
  backbone: [vanilla, modern]

tune:
  sampler: grid
  prune: false
  space:
    train.rate: [1.25e-3, 2.5e-3, 5e-3, 1e-2, 2e-2]
