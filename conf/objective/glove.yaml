# @package _global_
# GloVe: vectors fitted to co-occurrence counts.
objective:
  _target_: lm_ablate.GloVe
backbone: static
