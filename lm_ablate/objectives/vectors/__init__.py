"""Objectives that learn one vector for each token."""
