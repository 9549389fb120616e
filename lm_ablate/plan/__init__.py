"""From a study to its stages and their keys."""
