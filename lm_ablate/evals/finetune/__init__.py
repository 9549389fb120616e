"""The one fine-tuning loop, and its tasks."""
