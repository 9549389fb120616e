# What decides whether a small model learns to match a question with its passage, or a hypothesis
# with its premise? This is the pilot for the tasks of `reading`. It has a seed of its own, and
# scores a part of each task's training file, so it never reads a dev set.
base:
  scale: laptop
  corpus: wikibooks # Unless corpus.path is given.
  seed_offset: 1000
  backbone: xl
  data.segments: 2
  train: {tokens: 5M, rate: 0.01}
  finetune: {optimizer: muon, rate: 5.0e-3, dropout: 0.0}
  evals.squad1: {test_split: train, test_share: 0.02, length: 96, train_windows: 1, steps: 600}
  evals.mnli:
    test_split: train
    test_share: 0.05
    subsets: []
    main_subset: null
    published_test: []
    metrics: [accuracy]
    batch: 128
    epochs: 1
seeds: 1
evals: [squad1, mnli]

arms:
  DAE + XL:
    objective: mlm
    data: {overlap: true, direction: both}
    head.transform: true
    vs: untrained
  untrained: {objective: none, vs: []}

  # The pre-trained model.
  10M tokens: {from: DAE + XL, train.tokens: 10M, vs: untrained}
  16k vocabulary: {from: DAE + XL, tokenizer.vocab_size: 16384, vs: "untrained, 16k vocabulary"}
  untrained, 16k vocabulary: {from: untrained, tokenizer.vocab_size: 16384, vs: []}
  matching heads: {from: DAE + XL, backbone: {layers: 3, init: matching}, vs: "untrained, matching heads"}
  untrained, matching heads: {from: untrained, backbone: {layers: 3, init: matching}, vs: []}

  # The fine-tuning.
  longer: {from: DAE + XL, evals.squad1.steps: 1500, evals.mnli.epochs: 3, vs: "untrained, longer"}
  untrained, longer: {from: untrained, evals.squad1.steps: 1500, evals.mnli.epochs: 3, vs: []}
  BERT's head: {from: DAE + XL, evals.squad1.head: bert, evals.mnli.skip: true, vs: "untrained, BERT's head"}
  untrained, BERT's head: {from: untrained, evals.squad1.head: bert, evals.mnli.skip: true, vs: []}
  half the rate: {from: DAE + XL, finetune.rate: 2.5e-3, evals.mnli.skip: true}
  twice the rate: {from: half the rate, finetune.rate: 1.0e-2, vs: DAE + XL}
  AdamW: {from: half the rate, finetune.optimizer: adamw, vs: DAE + XL}
  AdamW, half the rate: {from: AdamW, finetune.rate: 1.25e-3, vs: DAE + XL}
  windows without the answer: {from: DAE + XL, evals.squad1.train_windows: 2, evals.mnli.skip: true}
