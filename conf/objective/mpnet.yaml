# MPNet: permutation LM with a MASK in the place of each target that is still to come.
_target_: lm_ablate.MPNet
