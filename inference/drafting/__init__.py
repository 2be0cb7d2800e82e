"""Speculation: guess the next tokens, and check several in one trip round the ring."""
