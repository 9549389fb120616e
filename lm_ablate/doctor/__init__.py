"""`doctor`: trying a machine or a cluster before a study is spent on it."""
