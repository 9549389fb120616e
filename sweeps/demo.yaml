# A first study that needs no data and no network: three objectives at two lengths, on the State
# of the Union addresses (American Presidency Project). Three seeds are the fewest that give verdicts.
base:
  scale: tiny
  corpus: sotu
  tokenizer: {vocab_size: 1024, sample_chars: 1000000}
  backbone: xl
  backbone.width: 64
  backbone.mem_len: 0
  data.length: 32
  train: {tokens: 400000, batch: 32, rate: 5.0e-3}
  trainer.validation_tokens: 4096
  finetune: {length: 64, train_examples: 2000, rate: 2.0e-3} # For 'evals=[cloze,century]'.
  evals.cloze: {passages: 1500, length: 24, metrics: [loss, chain_loss]}
  evals.heldout.tokens: 20000
seeds: 3
evals: [cloze]
primary: cloze.loss

ladder:
  - train.tokens: 100000
  - {}

arms:
  masked: {objective: mlm}
  permutation: {objective: plm, vs: masked}
  autoregressive: {objective: ar, vs: masked}
