"""The hook: a removal put on a transformers model."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, NoReturn, Self

import torch
import transformers
from torch import Tensor, nn

from caft.errors import CaftError
from caft.patching import patched
from caft.removal.anatomy import (
    cache_among,
    find_decoder,
    is_in_backward,
    language_model,
    stream_of,
    text_config,
    with_stream,
)
from caft.removal.positions import Scope, is_edited
from caft.removal.receipts import Receipt, check_receipt
from caft.removal.spec import RemovalSpec, edits_of

_BUILT_IN_MODES = ("greedy_search", "sample", "beam_search", "beam_sample", "assisted_generation")
_PACKS_ROWS = "it lays all the prompts in one row"


class Hook:
    """A context manager that edits a model's blocks. With no `spec` it installs nothing and counts nothing.

    While it is entered, the model's `generate`, its `init_continuous_batching` and each edited block's checkpointing
    function are wrapped. Entering and leaving drop the process's compiled code, which would ignore the hook.
    Beams, static caches, assistant models, pipelines and torch.compile work. `check_followable` names what does not.
    With the model's own gradient checkpointing, call `backward` inside the `with` block.
    In an nnsight trace, the edited block's `.output` may come before the edit: read the next block's `.input`.
    """

    def __init__(self, model: nn.Module, spec: RemovalSpec | None) -> None:
        self.spec = spec
        self.scope: Scope = spec.scope if spec else "response"
        self.enabled = True
        self._model = language_model(model)
        self._decoder, self._blocks = find_decoder(model)
        if spec:
            spec.direction.check_fits(len(self._blocks), text_config(model).hidden_size)
        self._installed: ExitStack | None = None
        self._edits = edits_of(spec) if spec else {}
        self._edited: dict[int, Tensor] = {}
        # The state of a pass is kept here and not per thread: on a GPU, autograd recomputes on a thread of its own.
        self._mask: Tensor | None = None
        self._recomputing = False
        self._prompt_length: int | None = None  # It is known only within `generate`, and includes the padding.
        self._cached = 0  # Within `generate`, this many columns come before the present forward pass.

    def __enter__(self) -> Self:
        if self._installed:
            raise CaftError("this removal is in place already")
        self._installed = undo = ExitStack()
        if self.spec:
            for block in self._edits:
                # It goes first among the hooks, so that whatever reads this block's output reads it edited.
                undo.enter_context(self._blocks[block].register_forward_hook(partial(self._edit, block), prepend=True))
            undo.enter_context(self._decoder.register_forward_pre_hook(self._before_forward, with_kwargs=True))
            generate = self._finding_the_prompt(self._model.generate)
            start_batching = self._only_while_off(self._model.init_continuous_batching)
            undo.enter_context(patched(self._model, generate=generate, init_continuous_batching=start_batching))
            _forget_compiled_code()
            undo.callback(_forget_compiled_code)
        return self

    def __exit__(self, *_: object) -> None:
        if self._installed:
            self._installed.close()
        self._installed = None

    def __getstate__(self) -> dict[str, Any]:
        if self._installed:
            raise CaftError("a model cannot be copied or pickled while a removal is on it: copy its state_dict()")
        return vars(self)

    @contextmanager
    def at(self, mask: Tensor) -> Iterator[None]:
        """Edit the positions in `mask` [batch, tokens]. In an integer mask, n marks a position that n answers share."""
        if mask.ndim != 2 or mask.is_floating_point():
            raise CaftError(f"the mask must be bool [batch, tokens], not {mask.dtype} {list(mask.shape)}")
        with patched(self, _mask=mask.clone()):
            yield

    def take_counts(self) -> dict[int, int]:
        """The tokens edited at each block since this was last asked."""
        counts, self._edited = self._edited, {}
        return {block: int(count) for block, count in counts.items()}

    def receipt(self, name: str, lengths: Iterable[tuple[int, int]]) -> Receipt:
        """Check all that has run since this was last asked: the pass `name`, on these (prompt, answer) `lengths`."""
        return check_receipt(name, self.spec, lengths, self.take_counts())

    @torch.compiler.disable
    def _edit(self, block: int, _module: nn.Module, _args: Any, output: Any) -> Any:
        if not self._recomputing and is_in_backward():
            raise CaftError(
                "a block is being recomputed by checkpointing that the removal cannot follow: "
                "use the model's own gradient_checkpointing_enable()"
            )
        if not self.enabled:
            return output
        stream = stream_of(output)
        mask = self._mask_for(stream)
        if not self._recomputing:
            self._edited[block] = mask.sum() + self._edited.get(block, 0)
        with torch.inference_mode(False):  # A copy made in inference mode could not be used for training later.
            edit = self._edits[block] = self._edits[block].to(stream.device)
        return with_stream(output, edit.apply(stream, mask != 0))

    def _mask_for(self, stream: Tensor) -> Tensor:
        rows, tokens = stream.shape[:2]
        if self._mask is not None:
            if self._mask.shape != (rows, tokens):
                raise CaftError(f"the mask is {list(self._mask.shape)}, but this forward pass is {[rows, tokens]}")
            return self._mask.to(stream.device)
        if self._prompt_length is None and self.scope == "response":
            raise CaftError(
                "the removal cannot tell where the prompt ends in a plain forward pass: "
                "run it inside `with hook.at(mask):`, or set `hook.enabled = False`"
            )
        columns = torch.arange(tokens, device=stream.device) + self._cached
        return is_edited(columns, self._prompt_length or 0, self.scope).expand(rows, tokens)

    @torch.compiler.disable
    def _before_forward(self, _module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        assert self._installed
        if self._prompt_length is not None:
            cache = cache_among([*args, *kwargs.values()])
            self._cached = 0 if cache is None else int(cache.get_seq_length())
        # Checkpointing may be switched on at any time, so look for it at every pass.
        for block in self._edits:
            module = self._blocks[block]
            checkpoint = getattr(module, "_gradient_checkpointing_func", None)
            if checkpoint and getattr(checkpoint, "hook", None) is not self:
                self._installed.enter_context(patched(module, _gradient_checkpointing_func=self._bind(checkpoint)))

    def _bind(self, checkpoint: Callable[..., Any]) -> Callable[..., Any]:
        """Make a block that is recomputed in backward see the mask and the switch of its own forward pass."""

        def bound(block: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            mask, enabled, runs = self._mask, self.enabled, 0

            def run(*args: Any, **kwargs: Any) -> Any:
                nonlocal runs
                runs += 1
                if not self._installed:
                    raise CaftError("with gradient checkpointing, call backward() inside the removal's `with` block")
                with patched(self, _mask=mask, enabled=enabled, _recomputing=runs > 1):
                    return block(*args, **kwargs)

            return checkpoint(run, *args, **kwargs)

        bound.hook = self  # type: ignore[attr-defined]
        return bound

    def _finding_the_prompt(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(generate)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if not self.enabled:
                return generate(*args, **kwargs)
            if self._mask is not None:
                raise CaftError("generate() finds its own positions: call it outside `hook.at(mask)`")
            arguments = named_arguments(args, kwargs)
            check_followable(self._model, arguments)
            # generate() compiles itself for a static cache on a GPU, into one graph that no hook may break.
            with (
                patched(self, _prompt_length=prompt_width(arguments)),
                patched(arguments.get("generation_config") or self._model.generation_config, disable_compile=True),
            ):
                return generate(*args, **kwargs)

        return wrapped

    def _only_while_off(self, start_batching: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(start_batching)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if self.enabled:
                raise CaftError(f"the removal refuses continuous batching, as in generate_batch(): {_PACKS_ROWS}")
            return start_batching(*args, **kwargs)

        return wrapped


def _forget_compiled_code() -> None:
    """Code that torch.compile has traced takes no notice of a hook added later."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if frames and frames.input_codes.seen:
        torch.compiler.reset()


def named_arguments(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Give the arguments of a call of `generate` by name, also those that were given by position."""
    _, *names = inspect.signature(transformers.GenerationMixin.generate).parameters
    return dict(zip(names, args, strict=False)) | kwargs


def check_followable(model: Any, arguments: dict[str, Any]) -> None:
    """The hook follows a `generate` in which each row is one sequence, which only grows from its prompt.

    Refuse any other, whether a keyword, the given config or the model's own config asks for it.
    """
    config, _ = model._prepare_generation_config(**{"generation_config": None} | arguments)
    assistant, cache = arguments.get("assistant_model"), cache_among(arguments.values())
    attention = arguments.get("attention_mask")
    if config.cache_implementation == "paged":
        _refuse("cache_implementation='paged'", _PACKS_ROWS)
    if config.guidance_scale not in (None, 1):
        _refuse("guidance_scale", "its second prompt ends elsewhere")
    if config.token_healing:
        _refuse("token_healing", "it moves the prompt's end")
    if config.assistant_early_exit is not None:
        _refuse("assistant_early_exit", "the model would take its own drafts for prompt")
    if assistant is not None and find_decoder(model)[0] in assistant.modules():
        _refuse("the model as its own assistant_model", "the model would take its own drafts for prompt")
    if arguments.get("custom_generate") is not None:
        _refuse("custom_generate", "it cannot know what passes that code makes")
    if (mode := config.get_generation_mode(assistant).value) not in _BUILT_IN_MODES:
        _refuse(mode, "it cannot know what passes that code makes")
    if attention is not None and not attention[:, -1].all():
        _refuse("right padding", "set tokenizer.padding_side = 'left'")
    if cache is not None and int(cache.get_seq_length()):
        _refuse("a filled cache", "it cannot tell what was edited in it")


def prompt_width(arguments: dict[str, Any]) -> int:
    """With padding on the left, every row's prompt ends in the last column."""
    given = (arguments.get(name) for name in ("inputs_embeds", "input_ids", "inputs"))
    prompts = next((value for value in given if value is not None), None)
    return 1 if prompts is None else int(prompts.shape[1])


def _refuse(what: str, why: str) -> NoReturn:
    raise CaftError(f"the removal refuses {what} in generate(): {why}")
