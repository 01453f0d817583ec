"""Networks, and the checkpoints that fill them."""
