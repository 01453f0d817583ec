"""Device state that outlives a step: tables and graphs."""
