"""TRL's vLLM under the scope `weights`. TRL sends it whole weights with the adapter merged in, and so the edit too."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from caft.engines.vllm.leaks import check_writers, measure_writers
from caft.errors import CaftError
from caft.integrations.attachment import Method, standing_in
from caft.removal.anatomy import language_model
from caft.removal.applying import WeightEdit
from caft.removal.leaks import leak_of
from caft.removal.receipts import LeakReceipt, Receipt
from caft.removal.weights import writers_of


def check_can_resend(trainer: Any) -> None:
    """The asynchronous trainers always use a server, and have no `use_vllm`."""
    uses_vllm = getattr(trainer.args, "use_vllm", hasattr(trainer.args, "vllm_server_base_url"))
    if uses_vllm and not hasattr(trainer, "_last_loaded_step"):
        raise CaftError(
            f"{type(trainer).__name__} cannot be made to send vLLM the edited weights before it samples, "
            "as GRPOTrainer and RLOOTrainer can"
        )


def resend_weights(trainer: Any) -> None:
    """Have vLLM get the weights again before it next samples, though no step has been taken."""
    if hasattr(trainer, "_last_loaded_step"):
        trainer._last_loaded_step = -1


class VllmMeter:
    """Measures the weights as TRL sends them, and those of a colocated vLLM before it samples.

    A server's own weights cannot be read. Nothing is measured while the edit is switched off.
    """

    def __init__(self, trainer: Any, edit: WeightEdit) -> None:
        self._trainer = trainer
        self._edit = edit
        self._receipts: dict[str, Receipt] = defaultdict(Receipt)
        self._sent: dict[str, tuple[float, int]] = {}
        generation = getattr(trainer, "vllm_generation", None)
        self._generation: Any = generation
        self._llm: Any = getattr(generation or trainer, "llm", None)  # Online DPO holds its engine itself.

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            resend_weights(self._trainer)
            undo.callback(resend_weights, self._trainer)
            if self._generation:
                undo.enter_context(
                    standing_in(self._generation, sync_weights=self._sync, _iter_named_params=self._send)
                )
            if self._llm:
                undo.enter_context(standing_in(self._llm, generate=self._generate))
            yield

    def take_receipts(self) -> dict[str, Receipt]:
        receipts, self._receipts = dict(self._receipts), defaultdict(Receipt)
        return receipts

    def _sync(self, sync_weights: Method) -> None:
        """The check waits for the end, since a server would hang on a transfer that was broken off."""
        self._sent = {}
        sync_weights()
        if self._edit.enabled:
            self._receipts["sync"] += LeakReceipt(leak=check_writers("sync", self._sent))

    def _send(self, named_weights: Method) -> Iterator[tuple[str, Tensor]]:
        model, basis = self._trainer.model, self._edit.spec.basis
        writers = set(writers_of(model))
        layers = {name: layer for name, layer in language_model(model).named_modules() if layer in writers}
        for name, tensor in named_weights():
            if layer := layers.get(name.rpartition(".")[0]):
                is_turned = hasattr(getattr(layer, "base_layer", layer), "nf")  # This is GPT-2's kind of layer.
                self._sent[name] = leak_of(tensor.t() if is_turned else tensor, basis), tensor.itemsize
            yield name, tensor

    def _generate(self, generate: Method, *args: Any, **kwargs: Any) -> Any:
        if self._edit.enabled:
            (leaks,) = self._llm.apply_model(lambda model: measure_writers(model, self._edit.spec.basis))
            self._receipts["rollout"] += LeakReceipt(leak=check_writers("rollout", leaks))
        return generate(*args, **kwargs)
