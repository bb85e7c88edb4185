"""What keeps a fit from being made, although nothing is wrong with its settings."""

from caft.errors import CaftError


class NothingToFit(CaftError):
    """The source gives too little to fit on. In a re-fit that is no error, and the `reason` is recorded."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason or message
