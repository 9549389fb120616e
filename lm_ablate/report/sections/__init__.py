"""The report's tables and warnings."""
