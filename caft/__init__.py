"""Remove a learned direction from the residual stream, in training and at inference."""

from typing import TYPE_CHECKING

from caft.lazy import lazy_names

if TYPE_CHECKING:
    from caft.direction import Direction
    from caft.engines import train
    from caft.errors import CaftError, ReceiptError
    from caft.evaluation import evaluate, generate
    from caft.hook import add, remove
    from caft.models import load_model
    from caft.removal import RemovalSpec

__all__ = [
    "CaftError",
    "Direction",
    "ReceiptError",
    "RemovalSpec",
    "add",
    "evaluate",
    "generate",
    "load_model",
    "remove",
    "train",
]

__getattr__ = lazy_names(
    __name__,
    direction=["Direction"],
    engines=["train"],
    errors=["CaftError", "ReceiptError"],
    evaluation=["evaluate", "generate"],
    hook=["add", "remove"],
    models=["load_model"],
    removal=["RemovalSpec"],
)
