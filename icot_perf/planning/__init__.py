"""From a study to checked rows, their engines and their turns. Nothing here loads weights."""
