"""The text side of the engine: it checks requests, hands jobs to the core, and turns their tokens into replies."""
