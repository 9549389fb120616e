# Does every run get going? The report flags any that ends near the unigram loss.
base: {scale: laptop, train.tokens: 600k, trainer.validations: 0, evals.heldout.tokens: 20000}
seeds: 10
evals: [heldout]

grid:
  objective: [mlm, plm, ar]
  backbone: [vanilla, xl]
