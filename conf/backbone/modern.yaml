# Rotary positions, RMSNorm before each sublayer, SwiGLU and no biases. It is `vanilla` with these
# switches, and exports as a Llama.
_target_: lm_ablate.VanillaTransformer
positions: rope
norm: rms
norm_first: true
gated: true
activation: silu
bias: false
segments: 0
