"""What an attached trainer's checkpoint holds of the removal, and holding a resumed run to it."""

from pathlib import Path

from pydantic import NonNegativeFloat, PositiveFloat

from caft.errors import CaftError
from caft.files import write_json
from caft.reading import read_json
from caft.removal.spec import RemovalSpec
from caft.schema import Settings, differences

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
