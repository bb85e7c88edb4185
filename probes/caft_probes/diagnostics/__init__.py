"""Why a run hacks, or does not: measures of its checkpoints, all on the same inputs. No run is trained here."""
