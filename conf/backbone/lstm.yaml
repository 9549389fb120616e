# An LSTM whose state carries from one window to the next.
_target_: lm_ablate.RecurrentNetwork
cell: lstm
