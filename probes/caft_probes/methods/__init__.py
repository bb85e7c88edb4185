"""Ways to find a direction. Each gives its vectors by block, and what it has to report."""
