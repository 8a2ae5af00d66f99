"""Checkpoints in any layout, opened as transformers names and packed into one form for the fast engines."""
