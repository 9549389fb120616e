"""Users' task files, read into examples."""
