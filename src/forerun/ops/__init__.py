"""The few operations that everything above uses, and the back ends that provide them."""
