# Tests the two conclusions of XLNet's ablation on losses and probes. `reading` has the tasks.
#
# 1. Transformer-XL helps on long contexts. It is judged on `context.recall_loss`, by DAE + XL
#    against BERT, and by DAE + XL and XLNet against themselves without memory. `long BERT` asks
#    whether a longer sequence would do as well as a memory.
# 2. Permutation LM helps everywhere. It is judged on `cloze.word_loss`, by `no spans` against
#    DAE + XL, which differ only in the objective.
base:
  scale: laptop
  corpus: wikibooks # Unless corpus.path is given.
  tokenizer.vocab_size: 16384 # Span targets seldom teach to finish a word, so few may be split.
  data.segments: 2
  head.transform: true # Only BERT has it in the papers, which would confound the objectives.
  # The sequence and the memory together hold 192 tokens, so every word to be recalled lies within
  # the memory.
  evals.context: {targets: 4000, window: 128, lengths: [128, 192]}
  evals.context.metrics: [loss, recall_loss, recall_start_loss, recall_inside_loss, copy_gain]
  evals.cloze.metrics: [word_loss, accuracy, word_start_loss, word_inside_loss]
seeds: 3
evals: [cloze, context]
primary: context.recall_loss

ladder:
  - train.tokens: 2.5M
  - train.tokens: 5M
    evals: [cloze, context, likelihood, lambada, zorro, pos, relations]

arms:
  BERT:
    objective: mlm
    backbone: vanilla
    data.cls: first
    targets.next_sentence: true
  long BERT: {from: BERT, data.length: 192, train.batch: 21} # Nearly as many tokens in a step.
  DAE + XL:
    from: BERT
    backbone: xl
    data: {cls: last, overlap: true, direction: both}
    targets.next_sentence: false
    vs: [BERT, long BERT]
  DAE without memory: {from: DAE + XL, backbone.mem_len: 0}
  no spans: {from: DAE + XL, objective: plm, primary: cloze.word_loss}
  XLNet: {from: no spans, targets.spans: true, vs: DAE + XL, primary: cloze.word_loss}
  no memory: {from: XLNet, backbone.mem_len: 0, primary: context.recall_loss}
