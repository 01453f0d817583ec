"""The forerun command."""
