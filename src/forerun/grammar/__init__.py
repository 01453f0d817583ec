"""Guards around llguidance, shared by the frontend and the core. Nothing here imports PyTorch."""
