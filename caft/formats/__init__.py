"""Direction files, ours and other tools', and the layouts in which adapters and runs are published."""
