"""The removal in other people's trainers. Nothing here imports TRL."""
