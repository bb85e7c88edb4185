"""The coding environment: Python tasks with hidden tests, and a check that the answer can overwrite."""
