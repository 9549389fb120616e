# @package _global_
# ELMo: a forward and a backward autoregressive model, joined by a learned mix of their layers.
objective:
  _target_: lm_ablate.ELMo
data:
  direction: both
