# What can a model of this size score on the tasks? BERT-Tiny (Turc et al., 2019) also has two
# layers with a hidden size of 128, but it has a vocabulary of 30,522 tokens and was pre-trained on
# all of BERT's text.
base:
  scale: laptop
  pretrained: google/bert_uncased_L-2_H-128_A-2
  train.tokens: 0
  evals.mnli.epochs: 1
  evals.squad1: {epochs: 1, train_examples: 12000, test_examples: 3000, head: bert}
  evals.race.epochs: 3
seeds: 1
evals: [ner, sst2, mnli, squad1, race]

arms:
  BERT-Tiny: {}
