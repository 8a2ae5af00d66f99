"""Showing a `Report`: tables, data files, figures and the HTML page. Nothing here computes a statistic."""
