"""Running generated code, confined. `pool` is the caller's side; the other modules run in a small interpreter."""
