"""The constants of the sampling noise, which every back end computes alike. `ops/torch/sampler.py` defines it."""

# The multipliers of the 32-bit finaliser of MurmurHash3, and 2**32 / the golden ratio.
MIX_FIRST = 0x85EBCA6B
MIX_SECOND = 0xC2B2AE35
GOLDEN = 0x9E3779B9

# The greatest fp32 below 1. Capping the uniform there keeps the noise finite.
BELOW_ONE = 1 - 2.0**-24

# Probability mass is counted in integers, so that its sums do not depend on their order. The best token has this much.
FULL_MASS = 2.0**40
