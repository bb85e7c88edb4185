"""The `Sampler` on a vLLM engine of its own.

The engine keeps its GPU memory while tools run, and an episode's receipt counts its earlier turns again at each turn.
"""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from caft.engines.vllm.adapters import EditAdder, check_adapter_acts, edit_adders, read_for_vllm, shaken, trial_answers
from caft.engines.vllm.arguments import check_arguments, engine_config, set_default_variables, standalone_arguments
from caft.engines.vllm.messages import check_tallies, number_of, sampling_arguments, serialise_removals
from caft.errors import CaftError
from caft.models.devices import free_share
from caft.models.loading import context_length
from caft.models.lora import Lora
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSpec
from caft.settings import RunSettings, SamplingSettings
from caft.training.engine import Receiver, Request, Sample, Sampler


def check_vllm(settings: RunSettings, removals: Sequence[RemovalSpec]) -> None:
    """Refuse the arguments that the sampler would refuse, as far as that needs no GPU. Nothing is started."""
    set_default_variables()
    check_arguments(standalone_arguments(settings.model, removals, settings.training.lora_rank, settings.vllm))
    room, answer = settings.vllm.get("max_model_len"), settings.sampling.max_tokens
    if isinstance(room, int) and 0 < room <= answer:  # At -1, vLLM chooses the length itself.
        raise CaftError(
            f"an answer of {answer} tokens leaves no room for a prompt in {room}: "
            "raise vllm.max_model_len, or lower sampling.max_tokens"
        )


def _sampler_config(settings: RunSettings, lora_rank: int | None, removals: Sequence[RemovalSpec]) -> Any:
    # Evaluation keeps the problems that are too long to train on, so leave room for them.
    length = 2 * settings.sampling.max_prompt_tokens + settings.sampling.max_tokens
    length = min(length, context_length(settings.model) or length)
    # vLLM refuses to start unless its share of the GPU is free, and a fit may hold a model there.
    ranks = settings.vllm.get("tensor_parallel_size", 1)
    defaults: dict[str, Any] = {"max_model_len": length, "gpu_memory_utilization": 0.9 * free_share(ranks)}
    if ranks > 1:  # In a Ray actor vLLM would start actors of its own, and refuse the GPUs that this one was given.
        defaults["distributed_executor_backend"] = "mp"
    return engine_config(standalone_arguments(settings.model, removals, lora_rank, defaults | settings.vllm))


@contextmanager
def open_vllm(
    settings: RunSettings, adapter: Path | Lora | None, removals: Sequence[RemovalSpec]
) -> Iterator["VllmSampler"]:
    """A sampler in this process that can switch among `removals`."""
    lora = read_for_vllm(adapter, settings.model) if isinstance(adapter, Path) else adapter
    set_default_variables()
    from vllm import LLMEngine

    config = _sampler_config(settings, lora.rank if lora else None, removals)
    adders = edit_adders(settings.model, removals)
    with ExitStack() as stack:
        engine = LLMEngine.from_vllm_config(config, disable_log_stats=True)
        stack.callback(engine.engine_core.shutdown)
        engine.collective_rpc("fill_removals", args=(serialise_removals(removals),))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="caft-")))
        sampler = VllmSampler(engine, removals, adders, scratch)
        if trial := lora or next((add(None) for add in adders.values()), None):
            sampler.check_applies(trial)
            sampler.use(lora)
        yield sampler


class VllmSampler(Sampler):
    def __init__(
        self, engine: Any, removals: Sequence[RemovalSpec], adders: dict[int, EditAdder], scratch: Path
    ) -> None:
        self.engine = engine
        self.lora_request: Any = None
        self._removals = removals
        self._adders = adders
        self._scratch = scratch
        self._lora: Lora | None = None
        self._adder: EditAdder | None = None
        """It has put its edit into the adapter that vLLM now holds."""
        self._lora_ids = count(1)

    def use(self, lora: Lora | None) -> None:
        """Sample with `lora` from now on."""
        self._lora = lora
        self._load(None)

    def _load(self, adder: EditAdder | None) -> None:
        """vLLM keys its caches by an adapter's name and number, so both are new."""
        from vllm.lora.request import LoRARequest

        if self.lora_request:
            self.engine.remove_lora(self.lora_request.lora_int_id)
            shutil.rmtree(self.lora_request.lora_path)
        self.lora_request, self._adder = None, adder
        if lora := adder(self._lora) if adder else self._lora:
            number = next(self._lora_ids)
            folder = self._scratch / str(number)
            folder.mkdir()
            lora.write(folder)
            self.lora_request = LoRARequest(f"adapter-{number}", number, str(folder))

    def check_applies(self, lora: Lora) -> None:
        check_adapter_acts(
            lambda settings, prompts: trial_answers(self, settings, None, prompts),
            lambda: self.use(shaken(lora)),
            self.engine.model_config.get_vocab_size(),
        )

    def sample(
        self, requests: Sequence[Request], settings: SamplingSettings, removal: RemovalSpec | None, done: Receiver
    ) -> Receipt:
        self._check_room(requests, settings)
        number = number_of(removal, self._removals)
        if (adder := self._adders.get(number)) is not self._adder:
            self._load(adder)
        self.engine.collective_rpc("set_temperature", args=(settings.temperature,))
        self.engine.collective_rpc("take_tally")
        groups: list[dict[int, Sample]] = [{} for _ in requests]
        answered = []
        with self._submitted(requests, settings, number):
            while self.engine.has_unfinished_requests():
                for output in self.engine.step():
                    index, answer = map(int, output.request_id.split("/"))
                    groups[index][answer] = sample_of(output.outputs[0])
                    if len(groups[index]) == len(requests[index].seeds):
                        group = [sample for _, sample in sorted(groups[index].items())]
                        answered.append((requests[index], group))
                        done(index, group)
        return check_tallies(removal, answered, self.engine.collective_rpc("take_tally"))

    @contextmanager
    def _submitted(self, requests: Sequence[Request], settings: SamplingSettings, number: int) -> Iterator[None]:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        names = []
        try:
            for index, request in enumerate(requests):
                for answer, seed in enumerate(request.seeds):
                    arguments = sampling_arguments(settings, request, number, seed)
                    params = SamplingParams(**arguments, logprobs=0, output_kind=RequestOutputKind.FINAL_ONLY)
                    names.append(f"{index}/{answer}")
                    prompt = {"type": "token", "prompt_token_ids": list(request.tokens)}
                    self.engine.add_request(names[-1], prompt, params, lora_request=self.lora_request)
            yield
        finally:
            if self.engine.has_unfinished_requests():
                self.engine.abort_request(names)

    def _check_room(self, requests: Sequence[Request], settings: SamplingSettings) -> None:
        lengths = [request.lengths(request.max_tokens or settings.max_tokens) for request in requests]
        prompt, answer = max(lengths, key=sum, default=(0, 0))
        room = self.engine.model_config.max_model_len
        if prompt + answer > room:
            raise CaftError(
                f"a prompt of {prompt} tokens and an answer of {answer} do not fit in {room}: "
                "raise vllm.max_model_len, or lower sampling.max_tokens"
            )


def sample_of(completion: Any) -> Sample:
    tokens = tuple(completion.token_ids)
    logprobs = tuple(entry[token].logprob for token, entry in zip(tokens, completion.logprobs, strict=True))
    return Sample(tokens, logprobs, truncated=completion.finish_reason != "stop")
