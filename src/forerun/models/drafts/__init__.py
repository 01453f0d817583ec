"""Draft networks, and the checkpoint layouts that they come in."""
