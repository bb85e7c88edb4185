"""From the place in a model that an SAE reads, as other tools name it, to the block whose output that is."""

import re

from caft.errors import CaftError

_IN_A_BLOCK = re.compile(r"(?:\w+\.)*(?:blocks|layers|h)[._](\d+)(?:\.(.+))?")
_OUTPUTS = (None, "output", "hook_resid_post", "hook_out")
_INPUTS = ("input", "hook_resid_pre", "hook_in")


def is_site(name: str) -> bool:
    """Whether `name` is that of a model's part, such as `layers.3.mlp`, and not any folder's."""
    return bool(_IN_A_BLOCK.fullmatch(name)) or name.endswith(("embed_tokens", "embed_in", "wte"))


def block_of(site: str) -> int:
    """`site` is a hook of TransformerLens, as `blocks.3.hook_resid_pre` is, or a module, as `model.layers.3` is."""
    found = _IN_A_BLOCK.fullmatch(site)
    if found and found[2] in _OUTPUTS:
        return int(found[1])
    if found and found[2] in _INPUTS:
        return block_before(int(found[1]))
    raise not_a_block_output(site)


def block_before(block: int) -> int:
    """The block whose output is the input of `block`."""
    if block == 0:
        raise not_a_block_output("the input of block 0")
    return block - 1


def not_a_block_output(site: str) -> CaftError:
    return CaftError(f"it reads {site}, and caft needs an SAE of the residual stream at a block's output")


def not_an_autoencoder() -> CaftError:
    return CaftError("it is a transcoder or a crosscoder, and caft needs an SAE of the residual stream at one block")
