"""The engine that samples and learns in this process, on one device."""
