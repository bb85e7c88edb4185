"""The position rule: which of a sequence's tokens a removal edits. Training, fitting and vLLM all ask here.

The functions take whole numbers, tensors and numpy arrays alike.
"""

from typing import Any, Literal, TypeVar

Scope = Literal["response", "all", "weights", "adapter"]
IN_WEIGHTS: tuple[Scope, ...] = ("weights", "adapter")
"""These scopes have no hook, and act at every position. The second constrains only the adapter that is trained."""
Lengths = TypeVar("Lengths", bound=Any)


def first_edited(prompt_length: Lengths, scope: Scope) -> Lengths:
    """The first position that is edited. The last prompt token is the first whose logits predict the answer."""
    if scope == "response":
        return prompt_length - 1
    return prompt_length * 0


def is_edited(positions: Any, prompt_length: Any, scope: Scope) -> Any:
    """For each of `positions`, whether it is edited."""
    return positions >= first_edited(prompt_length, scope)


def count_edited(prompt_length: int, answer_length: int, scope: Scope) -> int:
    """How many of a sequence's tokens are edited. An answer's last token predicts nothing, so it is never run."""
    return prompt_length + answer_length - 1 - first_edited(prompt_length, scope)


def fault_with_scope(scope: Scope, strength: float, mode: str) -> str | None:
    """Say what is wrong with a removal that has these options."""
    if scope in IN_WEIGHTS and mode == "add":
        return f'mode = "add" does not go with scope = "{scope}", which can only take a direction out'
    if scope in IN_WEIGHTS and strength != 1:
        return f'strength = {strength:g} does not go with scope = "{scope}", which takes all of a direction out'
    return None
