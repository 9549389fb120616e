"""Tuning each arm with Optuna."""
