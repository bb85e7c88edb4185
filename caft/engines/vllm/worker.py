"""vLLM's `worker_cls`. Its public methods are called through `collective_rpc`.

The edit is installed before anything is compiled and reads fixed buffers, so it needs no eager mode.
The runner's input preparation and the model's `compute_logits` are wrapped, which is why vLLM's version is pinned.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform
from vllm.utils.torch_utils import async_tensor_h2d

from caft.engines.vllm.arguments import refuse_unsupported
from caft.engines.vllm.edit import BlockEdit
from caft.engines.vllm.leaks import Leaks, measure_writers
from caft.engines.vllm.messages import REMOVAL_KEY, deserialise_edit
from caft.engines.vllm.scheduler import Ledger
from caft.errors import ReceiptError

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker


class RemovalWorker(Worker):
    def load_model(self, **options: Any) -> None:
        refuse_unsupported(self.vllm_config)
        super().load_model(**options)  # Nothing is traced or captured yet.
        model, layout = self.model_runner.get_model(), self.vllm_config.additional_config["caft"]
        most = self.vllm_config.scheduler_config.max_num_batched_tokens
        self._tokens = torch.zeros(most, 2, dtype=torch.int64, device=self.device)
        self._ledger = Ledger(layout["scopes"])
        self._edits: dict[int, BlockEdit] = {}
        for block, slots, rank in layout["blocks"]:
            self._edits[block] = BlockEdit(self._tokens, slots, rank, self.model_config.get_hidden_size())
            self._edits[block].attach(getattr(model, "language_model", model).model.layers[block])
        self._bases: dict[int, Tensor] = {}
        """The vectors of each removal in the weights, by its number."""
        self._to_measure: set[tuple[int, int]] = set()
        """The numbers of each such removal and adapter that a request has asked for together. No adapter has 0."""
        self._mark_tokens_before_each_batch()
        self._temperature = 1.0
        self._divide_logits(model)

    def execute_model(self, scheduler_output: Any) -> Any:
        self._ledger.follow(scheduler_output)
        for new in scheduler_output.scheduled_new_reqs:
            if (number := (new.sampling_params.extra_args or {}).get(REMOVAL_KEY)) in self._bases:
                self._to_measure.add((number, new.lora_request.lora_int_id if new.lora_request else 0))
        return super().execute_model(scheduler_output)

    def fill_removals(self, removals: list[list[Any]]) -> None:
        """Take the vectors, and test that the model as compiled edits with them. No adapter may be loaded yet."""
        slots_taken: Counter[int] = Counter()
        for number, edits in enumerate(removals, 1):
            for block, parts in edits:
                edit = deserialise_edit(parts)
                if block is not None:
                    self._edits[block].fill(slots_taken[block], number, edit)
                    slots_taken[block] += 1
                elif edit.basis is not None:
                    self._bases[number] = edit.basis
        self.take_tally()
        self._self_test(0, [])
        for number, edits in enumerate(removals, 1):
            self._self_test(number, [block for block, _ in edits])

    def set_temperature(self, temperature: float) -> None:
        """vLLM gives log-probs either before the temperature or after top-p. Ours are those in between."""
        self._temperature = temperature or 1.0

    def take_tally(self) -> dict[str, Any]:
        """The positions run, the tokens that each block counted and the leaks, since this was last asked."""
        edited = [[block, int(edit.edited)] for block, edit in self._edits.items()]
        tally = {"positions": self._ledger.positions, "edited": edited, "leaks": self._take_leaks()}
        self._ledger.positions = 0
        for edit in self._edits.values():
            edit.edited.zero_()
        return tally

    def _take_leaks(self) -> Leaks:
        """Measure the weights as each request for a removal in them was run: with the adapter that it named."""
        runner = self.model_runner
        leaks: dict[str, tuple[float, int]] = {}
        for number, adapter in sorted(self._to_measure):
            slots = runner.lora_manager._adapter_manager.lora_index_to_id if adapter else []
            slot = slots.index(adapter) if adapter in slots else None
            found = measure_writers(runner.get_model(), self._bases[number], slot)
            leaks |= {f"{name} with adapter {adapter}": leak for name, leak in found.items()}
        self._to_measure.clear()
        return leaks

    def _self_test(self, number: int, blocks: list[int]) -> None:
        self._mark(torch.tensor([[number, 1]]))
        self.execute_dummy_batch()
        self._tokens.zero_()
        for block, count in self.take_tally()["edited"]:
            expected = 1 if block in blocks else 0
            if count != expected:
                raise ReceiptError(f"in vLLM's self-test, removal {number} edited {count} tokens at block {block}")

    def _mark(self, tokens: Any) -> None:
        self._tokens[: len(tokens)] = async_tensor_h2d(tokens, self.device)
        self._tokens[len(tokens) :] = 0

    def _mark_tokens_before_each_batch(self) -> None:
        """Only the runner knows a batch's order, and a replayed CUDA graph runs no Python, so this is the place."""
        runner, is_v2 = self.model_runner, self.use_v2_model_runner
        name = "prepare_inputs" if is_v2 else "_prepare_inputs"
        prepare = getattr(runner, name)

        def prepare_and_mark(*args: Any, **kwargs: Any) -> Any:
            prepared = prepare(*args, **kwargs)
            self._mark(self._ledger.tokens((prepared if is_v2 else runner.input_batch).req_ids))
            return prepared

        setattr(runner, name, prepare_and_mark)

    def _divide_logits(self, model: Any) -> None:
        compute = model.compute_logits

        def at_temperature(*args: Any, **kwargs: Any) -> Tensor | None:
            logits = compute(*args, **kwargs)
            return logits if logits is None or self._temperature == 1 else logits.float() / self._temperature

        model.compute_logits = at_temperature
