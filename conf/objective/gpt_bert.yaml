# GPT-BERT: masked rows and a few causal ones, all predicted from the position before.
_target_: lm_ablate.GPTBERT
