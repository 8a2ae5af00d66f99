"""Accuracy and fair batch-1 speed of implicit chain-of-thought models."""
