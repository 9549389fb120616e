# The tasks of XLNet's ablation, for the three rows that its two conclusions rest on.
#
# 1. Transformer-XL helps on long contexts: DAE + XL against BERT.
# 2. Permutation LM helps everywhere: XLNet against DAE + XL.
#
# Both are judged on SQuAD 1.1's F1. The vocabulary and the fine-tuning were chosen on the study
# `matching`. All arms have the same output head and the same task heads.
base:
  scale: laptop
  corpus: wikibooks # Unless corpus.path is given.
  data.segments: 2
  head.transform: true
  finetune: {optimizer: muon, dropout: 0.0}
  evals.squad1: {length: 96, train_windows: 1, steps: 600, validation_share: 0.02}
  evals.squad2: {length: 96, train_windows: 1, steps: 400, with_loss: true}
  evals.squad2.metrics: [f1, em, loss]
  evals.mnli: {batch: 128, steps: 1100, validation_share: 0.05}
  evals.race: {length: 96, batch: 16, steps: 250}
  evals.context: {targets: 4000, lengths: [128, 192]}
  evals.context.metrics: [loss, recall_loss, recall_start_loss, recall_inside_loss, copy_gain]
  evals.cloze.metrics: [word_loss, accuracy, word_start_loss, word_inside_loss]
seeds: 3
evals: [squad1, squad2, mnli, race, cloze, context]
primary: squad1.f1

arms:
  BERT:
    objective: mlm
    backbone: vanilla
    data.cls: first
    targets.next_sentence: true
    vs: untrained BERT
  DAE + XL:
    from: BERT
    backbone: xl
    data: {cls: last, overlap: true, direction: both}
    targets.next_sentence: false
    vs: [BERT, untrained XL]
  XLNet: {from: DAE + XL, objective: plm, targets.spans: true, vs: [DAE + XL, untrained XL]}
  untrained BERT: {objective: none, backbone: vanilla, data.cls: first, vs: []}
  untrained XL: {objective: none, backbone: xl, vs: []}
