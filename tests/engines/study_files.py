"""A study file from a dict of its settings."""

import json


def study_file(folder, values):
    """JSON's numbers, strings and arrays are TOML's too."""

    def lines(table, prefix=""):
        for key, value in table.items():
            nested = isinstance(value, dict) and value
            yield from lines(value, f"{prefix}{key}.") if nested else [f"{prefix}{key} = {json.dumps(value)}"]

    (folder / "tiny.toml").write_text("\n".join(lines(values)))
    return str(folder / "tiny.toml")
