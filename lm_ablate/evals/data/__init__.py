"""From users' files to a task's examples."""
