"""The ways in which bitsandbytes can hold a model's weights in 4 bits."""

from typing import Literal

FourBits = bool | Literal["nf4-single", "fp4-single", "fp4-double"]
"""False is for weights as they are, and True for QLoRA's scheme. The others are those of other people's trainers."""

SCHEMES: dict[FourBits, tuple[str, bool]] = {
    True: ("nf4", True),
    "nf4-single": ("nf4", False),
    "fp4-single": ("fp4", False),
    "fp4-double": ("fp4", True),
}
"""Each scheme's data type, and whether it has double quantisation."""
