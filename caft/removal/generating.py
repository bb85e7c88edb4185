"""The calls of `generate` that the hook can follow: each row is one sequence, which only grows from its prompt."""

import inspect
from typing import Any, NoReturn

import transformers

from caft.errors import CaftError
from caft.removal.anatomy import cache_among, find_decoder

_BUILT_IN_MODES = ("greedy_search", "sample", "beam_search", "beam_sample", "assisted_generation")
_PACKS_ROWS = "it lays all the prompts in one row"


def named_arguments(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Give the arguments of a call of `generate` by name, also those that were given by position."""
    _, *names = inspect.signature(transformers.GenerationMixin.generate).parameters
    return dict(zip(names, args, strict=False)) | kwargs


def check_followable(model: Any, arguments: dict[str, Any]) -> None:
    """Refuse what the hook cannot follow, whether a keyword, the given config or the model's own config asks for it."""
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


def refuse_continuous_batching() -> NoReturn:
    raise CaftError(f"the removal refuses continuous batching, as in generate_batch(): {_PACKS_ROWS}")


def prompt_width(arguments: dict[str, Any]) -> int:
    """With padding on the left, every row's prompt ends in the last column."""
    given = (arguments.get(name) for name in ("inputs_embeds", "input_ids", "inputs"))
    prompts = next((value for value in given if value is not None), None)
    return 1 if prompts is None else int(prompts.shape[1])


def _refuse(what: str, why: str) -> NoReturn:
    raise CaftError(f"the removal refuses {what} in generate(): {why}")
