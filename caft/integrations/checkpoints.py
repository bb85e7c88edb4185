"""What an attached trainer's checkpoint holds of the removal and the model, and holding a resumed run to it."""

from pathlib import Path

from pydantic import NonNegativeFloat, PositiveFloat

from caft.errors import CaftError
from caft.files import write_json
from caft.reading import read_json
from caft.removal.spec import RemovalSpec
from caft.runs.finding import ATTACHED_MODEL_FILE, AttachedModel
from caft.schema import Settings, differences
from caft.settings.run import FourBits

FADE_FILE = "attached-fade.json"


class FadeState(Settings):
    fade: NonNegativeFloat = 0.0
    scales: dict[int, PositiveFloat] = {}


def save_removal(folder: Path, spec: RemovalSpec, fading: FadeState) -> None:
    spec.save(folder)
    if fading.fade:
        write_json(folder / FADE_FILE, fading.model_dump(mode="json"))
    else:
        (folder / FADE_FILE).unlink(missing_ok=True)


def save_four_bits(folder: Path, scheme: FourBits) -> None:
    if scheme:
        write_json(folder / ATTACHED_MODEL_FILE, AttachedModel(load_in_4bit=scheme).model_dump())
    else:
        (folder / ATTACHED_MODEL_FILE).unlink(missing_ok=True)


def check_four_bits(folder: Path, scheme: FourBits) -> None:
    """Refuse to resume a checkpoint that was trained in 4 bits on a model that is rounded in another way."""
    file = folder / ATTACHED_MODEL_FILE
    if file.exists() and (stored := AttachedModel.read(file).load_in_4bit) != scheme:
        raise CaftError(f"{folder} was trained with load_in_4bit={stored!r}, and this trainer's model has {scheme!r}")


def scales_to_resume(folder: Path, spec: RemovalSpec, fade: float) -> dict[int, float]:
    """Give fade's stored scales, unless the checkpoint in `folder` was trained in another way."""
    stored = RemovalSpec.load(folder)
    if stored is None:
        raise CaftError(
            f"{folder} was trained with no removal, so it cannot be resumed with one: "
            "to go on from its weights, load them as the trainer's model, and train into another output_dir"
        )
    file = folder / FADE_FILE
    fading = FadeState.parse(read_json(file), file) if file.exists() else FadeState()
    if changes := differences(stored.describe() | {"fade": fading.fade}, spec.describe() | {"fade": fade}):
        raise CaftError(f"{folder} was trained with another removal:\n" + "\n".join(changes))
    return fading.scales
