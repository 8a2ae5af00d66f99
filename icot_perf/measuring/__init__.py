"""The timed loop, and all that is checked or recorded around it."""
