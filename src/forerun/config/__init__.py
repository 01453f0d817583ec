"""Settings, and the passes that resolve them."""
