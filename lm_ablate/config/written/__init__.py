"""Settings as text: files, arguments and Hydra's groups, before any key has a type."""
