"""The run folder and its record, and finding anyone's checkpoints."""
