"""Searching for the fastest tiles of the triton engine on the card at hand."""
