"""The statistics, measured on made-up studies whose truth is known.

    python -m lm_ablate.report.simulate

prints the tables in the docs. Every study goes through the report's own analysis; only the files
are replaced, by arrays in memory.
"""
