# What `scale=laptop` is worth: beside `tiny`'s recipe with twice the tokens, and in copying.
base: {scale: laptop, backbone: xl, objective: mlm}
seeds: 1
evals: [cloze, context]

arms:
  tiny for longer: {scale: tiny, train.tokens: 20M}
  masked: {vs: tiny for longer}
  permutation: {from: masked, objective: plm}
