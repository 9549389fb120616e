# SQuAD 1.1, in which every question has an answer. Dev is reported.
kind: span
title: SQuAD 1.1
metrics: [f1, em, loss]
with_loss: true
dataset: rajpurkar/squad
test_split: dev
scoring: words
published_train: 87599
published_test: [10570]
get_from: https://rajpurkar.github.io/SQuAD-explorer (train-v1.1.json and dev-v1.1.json)
