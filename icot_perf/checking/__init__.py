"""Trying the engines on the device at hand, each in a process of its own."""
