"""The answer browser: every answer of a study, packed for a script in the report that needs no server."""
