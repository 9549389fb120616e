# Zorro: 23 paradigms of 2,000 minimal pairs in a child's vocabulary, scored without fine-tuning.
kind: blimp
title: Zorro
metrics: [accuracy]
first: bad
hide_rest_of_word: true
half_for_ties: true
published_test: [46000]
get_from: https://github.com/phueb/Zorro (the folder sentences/babyberta)
