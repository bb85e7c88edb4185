"""Problem files, in each of the layouts that people have them in."""
