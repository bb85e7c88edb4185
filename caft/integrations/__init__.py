"""The removal in other people's trainers and servers. Nothing here imports TRL."""
