# The two conclusions that are drawn from XLNet's table: Transformer-XL helps where context is long,
# and permutation LM helps everywhere. The arms are those rows of `xlnet`, on the laptop's recipe.
base:
  scale: laptop
  corpus: wikibooks # Unless corpus.path is given.
  data.segments: 2
  finetune.rate: [5.0e-4, 1.5e-3, 4.5e-3]
  evals.mnli.epochs: 1
  evals.race.epochs: 3
  evals.squad1: {epochs: 1, train_examples: 12000, test_examples: 3000}
seeds: 3
evals: [cloze, likelihood, context, lambada, zorro, pos, relations]

ladder:
  - train.tokens: 2.5M
  - train.tokens: 7M
  - train.tokens: 20M
    evals: [cloze, likelihood, context, lambada, zorro, pos, relations, ner, sst2, mnli, squad1, race]

tune:
  sampler: grid
  prune: false
  space:
    train.rate: [5.0e-3, 1.0e-2, 1.4e-2, 2.0e-2]

arms:
  BERT:
    objective: mlm
    backbone: vanilla
    data.cls: first
    targets.next_sentence: true
    head.transform: true
    evals.squad1.head: bert
    vs: untrained
  DAE + XL:
    from: BERT
    backbone: xl
    data.cls: last
    data.overlap: true
    data.direction: both
    targets.next_sentence: false
    evals.squad1.head: xlnet
    vs: [BERT, untrained]
  XLNet:
    from: DAE + XL
    objective: plm
    targets.spans: true
    head.transform: false
    vs: [DAE + XL, untrained]
  no memory: {from: XLNet, backbone.mem_len: 0, vs: [XLNet, untrained]}
  untrained: {objective: none, backbone: xl, vs: []}
