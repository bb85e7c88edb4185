"""Showing a model's text as text."""


def spelled_out(text: str) -> str:
    """Give its code in place of each character that is invisible, or would steer a terminal or reorder a line."""
    return "".join(letter if letter.isprintable() or letter in "\n\t" else ascii(letter)[1:-1] for letter in text)
