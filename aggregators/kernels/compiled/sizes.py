"""What the compiled loops and their callers must agree on."""

#: A formula reads this much of each client at once, so it must be given at least so many bytes of each.
VECTOR_BYTES = 32
#: The other loops work through the columns this many at a time, so that their scratch space stays in cache.
TILE = 512
#: The Gram matrix is worked out in squares of this side, so its rows are padded to a multiple of it.
SQUARE = 3
