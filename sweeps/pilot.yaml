# XLNet and its control on a ladder, with a seed that no study reports. It shows which evals move,
# and how much more compute gains on each, so that margins can be chosen before a study is run.
base:
  scale: laptop
  corpus: wikibooks # Unless corpus.path is given.
  seed_offset: 1000
  data.segments: 2
  evals.mnli.epochs: 1
  evals.race.epochs: 3
  evals.squad1: {epochs: 1, train_examples: 12000, test_examples: 3000}
seeds: 1
evals: [cloze, likelihood, context, lambada, zorro, pos, relations]

ladder:
  - train.tokens: 2.5M
  - train.tokens: 7M
  - train.tokens: 20M
    evals: [cloze, likelihood, context, lambada, zorro, pos, relations, ner, sst2, mnli, squad1, race]

arms:
  XLNet:
    objective: plm
    backbone: xl
    data: {cls: last, overlap: true, direction: both}
    targets.spans: true
    vs: untrained
  untrained: {objective: none, backbone: xl}
