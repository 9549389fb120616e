"""What each kind of stage does, and the worker that runs one under its lock."""
