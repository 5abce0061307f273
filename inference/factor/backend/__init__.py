"""What is there only for speed and scale: tiling, compression, padding, streaming and sharding.

None of it changes a result beyond rounding, and the engines can be read without it.
"""
