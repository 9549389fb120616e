"""The report as a page, as text, and as files for programs."""
