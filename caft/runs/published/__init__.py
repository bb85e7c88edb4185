"""The layouts in which adapters and runs are published, on a hub or in a copy on this machine."""
