"""Loading a model, its tokenizer and an adapter, also with the weights in 4 bits, through bitsandbytes."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub.utils
import torch
import transformers
from torch import nn

from caft.errors import CaftError, CaftWarning
from caft.models.adapters import add_adapter, changes_the_base, load_adapter, merge, vocabulary_of
from caft.models.devices import computes_in_bfloat16
from caft.models.lora import freeze_below, read_lora
from caft.patching import patched
from caft.progress import in_long_call
from caft.removal.anatomy import check_takes_a_removal, language_model
from caft.removal.spec import RemovalSpec
from caft.removal.writers import QUANTISED, refusal, writers_of
from caft.runs.finding import Checkpoint, WholeModel, find_checkpoint
from caft.runs.migrations import AnySettings
from caft.settings import ModelSettings, RunSettings
from caft.settings.extras import require
from caft.settings.run import SCHEMES, FourBits

_TOKENIZER = "tokenizer.json"
_MAY_REPACK = "support_avx512bf16_for_cpu"
"""On some CPUs a layer with this flag repacks its weight for good, at its first pass that takes no gradient.

From then on it rounds its input to bfloat16, and passes no gradient to the layers below.
"""


class Loaded(NamedTuple):
    """A model that the user has loaded."""

    model: Any
    tokenizer: Any


def load_model(
    name: str | PathLike[str],
    adapter: str | PathLike[str] | None = None,
    *,
    revision: str | None = None,
    dtype: str = "auto",
    device: str = "auto",
    load_in_4bit: FourBits | None = None,
) -> tuple[Any, Any]:
    """A causal language model and its tokenizer, which pads on the left. No removal is on.

    `adapter` is a folder, or a hub id with an optional subfolder and revision: `owner/repo/sub/folder@revision`.
    Given alone, in place of `name`, a run or a checkpoint is loaded on the base model that it names.
    `load_in_4bit` is by default as the adapter was trained, and needs the extra `bitsandbytes`.

        model, tokenizer = caft.load_model("out/study/runs/joint-seed1")
    """
    settings = ModelSettings.parse(
        {"name": str(name), "revision": revision, "dtype": dtype, "device": device}, "load_model"
    )
    checkpoint = find_checkpoint(adapter) if adapter else None
    if not checkpoint and (checkpoint := _checkpoint_in_place_of(settings)):
        settings = settings.but(name=checkpoint.model, revision=checkpoint.revision)
    if load_in_4bit is None:
        load_in_4bit = checkpoint.load_in_4bit if checkpoint else False
    settings = settings.but(load_in_4bit=load_in_4bit)
    if checkpoint and checkpoint.removal:
        warnings.warn(
            f"{adapter or name} was trained with a removal, which is now off; `caft.apply` switches it on",
            CaftWarning,
            stacklevel=2,
        )
    folder = checkpoint.folder if checkpoint else None
    if folder and (fault := missing_tokenizer(settings, folder)):
        warnings.warn(fault, CaftWarning, stacklevel=2)
    return load_weights(settings, folder), load_tokenizer(settings, folder)


def _checkpoint_in_place_of(model: ModelSettings) -> Checkpoint | None:
    """Give the checkpoint that stands where a model's name was expected, or None if the name is a model's."""
    try:
        load_config(model)
        return None
    except CaftError as error:
        as_a_model = error
    try:
        checkpoint = find_checkpoint(model.name)
    except WholeModel:
        raise as_a_model from None
    except CaftError as error:
        if Path(model.name.partition("#")[0]).is_dir():
            raise CaftError(f"cannot load the model {model.name}: {error}") from None
        raise CaftError(f"{as_a_model}\nNor is it a checkpoint: {error}") from None
    if model.revision:
        raise CaftError(f"`revision` is a base model's, and {model.name} is a checkpoint: end its name with @REVISION")
    if not checkpoint.model:
        raise CaftError(f"{model.name} does not name its base model: give that first, and this as `adapter`")
    return checkpoint


def load_weights(settings: ModelSettings, adapter: Path | None = None) -> Any:
    device = device_of(settings)
    dtype = getattr(torch, dtype_of(settings, on_gpu=device.type == "cuda"))
    options = four_bit_options(settings.load_in_4bit, dtype, device) if settings.load_in_4bit else {}
    model = _pretrained(transformers.AutoModelForCausalLM, settings, dtype=dtype, **options)
    if settings.load_in_4bit and not four_bit_layers(model):
        raise CaftError(f"load_in_4bit would do nothing to {settings.name}, which is quantised in another way already")
    for layer in four_bit_layers(model):
        setattr(layer, _MAY_REPACK, False)
    model = model.to(device).eval().requires_grad_(False)
    return load_adapter(model, adapter) if adapter else model


def load_to_train(
    settings: ModelSettings, start: Path | None, rank: int, alpha: int, seed: int, blocks: Sequence[int] = ()
) -> Any:
    """Give the model with a fresh adapter to train in `blocks`, or in all, on top of the adapter in `start`.

    The start is merged into float32 weights, which is faster. Any other weights would round it, so there it stays
    apart, as it does in the checkpoints that are scored.
    """
    base = load_weights(settings)
    if start and base.dtype == torch.float32 and not getattr(base, "is_quantized", False):
        base, start = merge(load_adapter(base, start), start), None
    model = add_adapter(base, rank, alpha, seed, blocks, holds_a_start=bool(start))
    if start:
        freeze_below(model, read_lora(start))
    return model.eval()


def load_merged(settings: ModelSettings, adapter: Path) -> Any:
    """A plain model in float32, with `adapter` added in. An image-text model stays one, as verl and vLLM expect."""
    is_image_text = type(load_config(settings)) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind = transformers.AutoModelForImageTextToText if is_image_text else transformers.AutoModelForCausalLM
    model = _pretrained(kind, settings, dtype=torch.float32).requires_grad_(False)
    if four_bit_layers(model):
        raise CaftError(f"{settings.name} is in 4 bits, which would round away an adapter that is merged into it")
    return merge(load_adapter(model, adapter), adapter)


def load_as_published(settings: ModelSettings) -> Any:
    """The model on the CPU, in the precision of its files, for reading its weights."""
    return _pretrained(transformers.AutoModelForCausalLM, settings, dtype="auto")


def context_length(settings: ModelSettings) -> int | None:
    """The most tokens that the model was made to read, if its config says."""
    return getattr(load_config(settings).get_text_config(), "max_position_embeddings", None)


def without_weights(settings: ModelSettings) -> Any:
    """The model that `load_weights` would give, with the shapes of its tensors and nothing in them."""
    check_weights(settings)
    config = load_config(settings)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def check_removal(settings: ModelSettings, removal: RemovalSpec) -> None:
    """Refuse a model that cannot take `removal`, as far as that can be told without its weights."""
    model = without_weights(settings)
    if not removal.in_weights:
        return check_takes_a_removal(model, removal.direction.blocks)
    if settings.load_in_4bit or getattr(model.config, "quantization_config", None):
        raise refusal(model, QUANTISED)
    writers_of(model)


def check_weights(settings: ModelSettings) -> None:
    """Refuse what `load_weights` would, as far as that can be told without downloading or reading any weights."""
    if settings.load_in_4bit:
        require("bitsandbytes")
    config = load_config(settings)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CaftError(f"{settings.name} is a {config.model_type} model, and no causal language model")
    folder = Path(settings.name)
    if folder.is_dir() and not any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir()):
        raise CaftError(f"cannot load the model {settings.name}: its folder holds no weights")


def dtype_of(settings: ModelSettings, *, on_gpu: bool) -> str:
    if settings.dtype == "auto":
        return "bfloat16" if on_gpu else "float32"
    if settings.dtype == "fastest":
        return "bfloat16" if computes_in_bfloat16(on_gpu=on_gpu) else "float32"
    return settings.dtype


def with_settled_dtype(settings: AnySettings, begun: RunSettings | None) -> AnySettings:
    """`fastest` is worked out once, and what it came to is stored. Work that has `begun` keeps that on any machine."""
    model = settings.model
    if model.dtype != "fastest":
        return settings
    dtype = begun.model.dtype if begun else dtype_of(model, on_gpu=device_of(model).type == "cuda")
    return settings.but(model=model.but(dtype=dtype))


def copy_sharing_weights(model: Any) -> Any:
    """A copy that shares `model`'s weights. Adapters and hooks put on one leave the other as it is."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in [*model.parameters(), *model.buffers()]})


def adapted_copy(model: Any, adapter: Path) -> Any:
    """Give a copy of `model` with the adapter on it. It shares the weights, unless the adapter would change them."""
    if (vocabulary_of(adapter) or 0) > len(model.get_input_embeddings().weight):
        raise CaftError(f"the adapter in {adapter} has new tokens, which the model that it is held against lacks")
    return load_adapter(copy.deepcopy(model) if changes_the_base(adapter) else copy_sharing_weights(model), adapter)


def missing_tokenizer(settings: ModelSettings, adapter: Path) -> str | None:
    """Say what is wrong if the adapter has new tokens, and no tokenizer that knows them."""
    rows = vocabulary_of(adapter)
    if rows and not (adapter / _TOKENIZER).exists() and rows > load_config(settings).get_text_config().vocab_size:
        return f"the adapter in {adapter} has new tokens, and no tokenizer that knows them: save that beside it"
    return None


def load_tokenizer(settings: ModelSettings, adapter: Path | None = None) -> Any:
    """Give the model's tokenizer, or the one beside the `adapter` if that has more tokens."""
    tokenizer = _pretrained(transformers.AutoTokenizer, settings, padding_side="left")
    if adapter and (adapter / _TOKENIZER).exists():
        own = _pretrained(transformers.AutoTokenizer, ModelSettings(name=str(adapter)), padding_side="left")
        tokenizer = max(tokenizer, own, key=len)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_config(settings: ModelSettings) -> Any:
    return _pretrained(transformers.AutoConfig, settings)


def end_tokens(settings: ModelSettings) -> set[int]:
    """The ids that the model's own files say end an answer. Chat models often have several."""
    try:
        ids = transformers.GenerationConfig.from_pretrained(settings.name, revision=settings.revision).eos_token_id
    except OSError:
        ids = getattr(load_config(settings).get_text_config(), "eos_token_id", None)
    return _as_set(ids)


def end_tokens_of(model: Any) -> set[int]:
    """As `end_tokens`, for a model that is loaded."""
    return _as_set(language_model(model).generation_config.eos_token_id)


def _as_set(ids: int | list[int] | None) -> set[int]:
    return {ids} if isinstance(ids, int) else set(ids or ())


def device_of(settings: ModelSettings) -> torch.device:
    name = settings.device
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise CaftError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from None


def _pretrained(kind: Any, settings: ModelSettings, **options: Any) -> Any:
    try:
        with _no_bars_in_a_long_call(), _without_vllms_configs():
            return kind.from_pretrained(settings.name, revision=settings.revision, **options)
    except (OSError, ValueError) as error:
        raise CaftError(f"cannot load the model {settings.name}: {str(error).splitlines()[0]}") from None


def _without_vllms_configs() -> AbstractContextManager[None]:
    """vLLM registers configs of its own for some models, such as Qwen3.5, which transformers cannot build them from."""
    registered = transformers.CONFIG_MAPPING._extra_content
    kept = {name: kind for name, kind in registered.items() if not kind.__module__.startswith("vllm.")}
    return patched(transformers.CONFIG_MAPPING, _extra_content=kept)


@contextmanager
def _no_bars_in_a_long_call() -> Iterator[None]:
    """transformers' own bars would break into that call's display, or into its silence."""
    if not (in_long_call() and transformers.logging.is_progress_bar_enabled()):
        yield
        return
    hub_was_quiet = huggingface_hub.utils.are_progress_bars_disabled()
    transformers.logging.disable_progress_bar()  # This switches the hub's bars too.
    try:
        yield
    finally:
        transformers.logging.enable_progress_bar()
        if hub_was_quiet:
            huggingface_hub.utils.disable_progress_bars()


def four_bit_options(scheme: FourBits, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """The arguments of `from_pretrained` for a model that is held by `scheme`, and computes in `dtype`."""
    require("bitsandbytes")
    kind, double = SCHEMES[scheme]
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double, bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": config, "device_map": {"": device}}


def four_bit_layers(model: nn.Module) -> list[nn.Module]:
    """The layers are told by their weights' class, so that bitsandbytes need not be installed."""
    return [layer for layer in model.modules() if type(getattr(layer, "weight", None)).__name__ == "Params4bit"]


def scheme_of(model: nn.Module) -> FourBits:
    """Give the value of `load_in_4bit` with which caft would round the weights as they are rounded in `model`."""
    weights: list[Any] = [layer.weight for layer in four_bit_layers(model)]
    found = (weights[0].quant_type, bool(weights[0].compress_statistics)) if weights else None
    return next((scheme for scheme, options in SCHEMES.items() if options == found), False)


@contextmanager
def without_repacking(model: nn.Module) -> Iterator[None]:
    """Keep a user's 4-bit layers trainable and the same in every pass, and then leave them as they were."""
    with ExitStack() as undo:
        for layer in four_bit_layers(model):
            undo.enter_context(patched(layer, **{_MAY_REPACK: False}))
        yield
