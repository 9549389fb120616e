"""Evals that leave the model as it is."""
