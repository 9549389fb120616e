"""Running a plan, watching it, and packing and merging its results."""
