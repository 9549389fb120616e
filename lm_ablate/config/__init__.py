"""From a study file and a command line to typed settings."""
