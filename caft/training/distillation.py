"""The loss of distilling: how far a student with no removal is from a teacher that has it on."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from caft.models.fast.head import Head
from caft.models.fast.network import Network, Packed
from caft.removal.hook import Hook
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSpec


@dataclass(frozen=True)
class Distillation:
    """The teacher must be a frozen copy. If it shared the student's weights, the target would move with every step."""

    teacher: Network
    student: Network
    removal: RemovalSpec

    def __call__(self, packed: Packed) -> tuple[Tensor, Receipt]:
        """Give KL(teacher ‖ student), over the whole vocabulary, where each answer token is predicted."""
        distinct, rows = torch.cat(packed.predictors).to(self.student.device).unique(return_inverse=True)
        with torch.no_grad(), Hook(self.teacher.model, self.removal) as hook:
            targets = self.teacher.states(packed, hook)[distinct]
        receipt = packed.check_receipt("teacher", hook)
        states = self.student.states(packed, Hook(self.student.model, None))[distinct]
        return self._head.kl(targets, states)[rows], receipt

    @cached_property
    def _head(self) -> Head:
        return self.student.head.in_float32()  # In bfloat16 the logits' rounding would be most of a small KL.
