"""Turning what was stored into figures: statistics, the rules on conditions, summaries."""
