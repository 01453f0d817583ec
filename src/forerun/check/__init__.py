"""`forerun check`: whether a pairing of target and draft works, and if not, why."""
