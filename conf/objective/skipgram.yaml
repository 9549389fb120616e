# @package _global_
# word2vec's skip-gram with negative sampling.
objective:
  _target_: lm_ablate.SkipGram
backbone: static
