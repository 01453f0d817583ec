"""Who holds which KV pages."""
