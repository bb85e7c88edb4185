"""Reading files as people save them. Every fault is a `CaftError` that names the file and, where it can, the line."""

from caft.reading.documents import read_json, read_toml
from caft.reading.records import Record, read_records
from caft.reading.text import read_text

__all__ = ["Record", "read_json", "read_records", "read_text", "read_toml"]
