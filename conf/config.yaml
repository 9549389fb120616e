# Hydra's root. Each arm makes its own choices, so none is made here; the defaults are objective=mlm,
# backbone=vanilla, corpus=files, scale=tiny and launcher=local. An experiment may override them.
defaults:
  - objective: null
  - backbone: null
  - corpus: null
  - scale: null
  - launcher: null
  - _self_
