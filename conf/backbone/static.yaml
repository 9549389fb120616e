# One vector for each token, for skipgram and glove.
_target_: lm_ablate.StaticVectors
