"""The removal on a transformers model."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, Self

import torch
from torch import Tensor, nn

from caft.direction import Direction
from caft.errors import CaftError
from caft.patching import patched
from caft.removal.anatomy import cache_among, find_decoder, language_model, stream_of, text_config, with_stream
from caft.removal.spec import RemovalSpec, edit, first_edited
from caft.settings import Scope


def remove(model: nn.Module, direction: Direction, *, strength: float = 1.0, scope: Scope = "response") -> "Hook":
    """Remove `direction` from `model`'s residual stream for the length of a `with` block.

    with caft.remove(model, direction) as removal:
        model.generate(**batch)          # finds the last prompt token itself
        with removal.at(mask):           # any other forward pass needs a bool [batch, tokens]
            model(input_ids)
    """
    return Hook(model, RemovalSpec(direction, strength, scope))


def add(model: nn.Module, direction: Direction, *, strength: float = 1.0, scope: Scope = "response") -> "Hook":
    """Steer: as `remove`, but add `strength` times the direction at its own size."""
    return Hook(model, RemovalSpec(direction, strength, scope, mode="add"))


class Hook:
    """Hooks on a model's blocks while it is entered. With no `spec` it installs nothing and counts nothing."""

    def __init__(self, model: nn.Module, spec: RemovalSpec | None) -> None:
        self.spec = spec
        self.scope: Scope = spec.scope if spec else "response"
        self.enabled = True
        self._model = language_model(model)
        self._decoder, self._blocks = find_decoder(model)
        if spec:
            spec.direction.check_fits(len(self._blocks), text_config(model).hidden_size)
        self._installed: ExitStack | None = None
        self._vectors: dict[int, Tensor] = {}
        self._edited: dict[int, Tensor] = {}
        # Kept here and not per thread: on a GPU, autograd recomputes blocks on a thread of its own.
        self._mask: Tensor | None = None
        self._recomputing = False
        self._start: int | None = None  # within `generate`: the first column to edit
        self._cached = 0  # within `generate`: the columns that come before this forward pass

    def __enter__(self) -> Self:
        if self._installed:
            raise CaftError("this removal is in place already")
        self._installed = undo = ExitStack()
        if spec := self.spec:
            for block in spec.direction.blocks:
                self._vectors[block] = spec.step(block) if spec.mode == "add" else spec.direction[block]
                # First among the hooks, so that whatever reads this block's output reads it edited.
                undo.enter_context(self._blocks[block].register_forward_hook(partial(self._edit, block), prepend=True))
            undo.enter_context(self._decoder.register_forward_pre_hook(self._before_forward, with_kwargs=True))
            undo.enter_context(patched(self._model, generate=self._finding_the_prompt(self._model.generate)))
            _forget_compiled_code()
            undo.callback(_forget_compiled_code)
        return self

    def __exit__(self, *_: object) -> None:
        if self._installed:
            self._installed.close()
        self._installed = None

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

    @torch.compiler.disable
    def _edit(self, block: int, _module: nn.Module, _args: Any, output: Any) -> Any:
        assert self.spec
        if not self._recomputing and torch._C._current_graph_task_id() != -1:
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
        if self._vectors[block].device != stream.device:
            with torch.inference_mode(False):
                self._vectors[block] = self._vectors[block].to(stream.device)
        return with_stream(output, edit(stream, mask != 0, self.spec, self._vectors[block]))

    def _mask_for(self, stream: Tensor) -> Tensor:
        rows, tokens = stream.shape[:2]
        if self._mask is not None:
            if self._mask.shape != (rows, tokens):
                raise CaftError(f"the mask is {list(self._mask.shape)}, but this forward pass is {[rows, tokens]}")
            return self._mask.to(stream.device)
        if self._start is None and self.scope == "response":
            raise CaftError(
                "the removal cannot tell where the prompt ends in a plain forward pass: "
                "run it inside `with removal.at(mask):`, or set `removal.enabled = False`"
            )
        columns = torch.arange(tokens, device=stream.device) + self._cached
        return (columns >= (self._start or 0)).expand(rows, tokens)

    @torch.compiler.disable
    def _before_forward(self, _module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        assert self.spec and self._installed
        if self._start is not None:
            cache = cache_among([*args, *kwargs.values()])
            self._cached = 0 if cache is None else int(cache.get_seq_length())
        # Checkpointing may be switched on at any time, so look for it at every pass.
        for block in self.spec.direction.blocks:
            module = self._blocks[block]
            checkpoint = getattr(module, "_gradient_checkpointing_func", None)
            if checkpoint and getattr(checkpoint, "removal", None) is not self:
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

        bound.removal = self  # type: ignore[attr-defined]
        return bound

    def _finding_the_prompt(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(generate)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if not self.enabled:
                return generate(*args, **kwargs)
            if self._mask is not None:
                raise CaftError("generate() finds its own positions: call it outside `removal.at(mask)`")
            start = first_edited(_prompt_width(args, kwargs), self.scope)
            # generate() compiles itself for a static cache on a GPU, into one graph that no hook may break.
            settings = kwargs.get("generation_config") or self._model.generation_config
            with patched(self, _start=start), patched(settings, disable_compile=True):
                return generate(*args, **kwargs)

        return wrapped


def _prompt_width(args: Any, kwargs: dict[str, Any]) -> int:
    """With padding on the left, every row's prompt ends in the last column."""
    given = [*args[:1], *(kwargs.get(name) for name in ("inputs_embeds", "input_ids", "inputs"))]
    prompts = next((value for value in given if value is not None), None)
    attention = kwargs.get("attention_mask")
    if attention is not None and not attention[:, -1].all():
        raise CaftError("the removal refuses right padding in generate(): set tokenizer.padding_side = 'left'")
    if (cache := cache_among(kwargs.values())) is not None and int(cache.get_seq_length()):
        raise CaftError("the removal refuses a filled cache in generate(): it cannot tell what was edited in it")
    if kwargs.get("guidance_scale") not in (None, 1):
        raise CaftError("the removal refuses guidance_scale in generate(): its second prompt ends elsewhere")
    return 1 if prompts is None else int(prompts.shape[1])


def _forget_compiled_code() -> None:
    """Code that torch.compile has traced takes no notice of a hook added later."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if frames and frames.input_codes.seen:
        torch.compiler.reset()
