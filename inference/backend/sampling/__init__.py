"""From logits to tokens.

    sampler  penalties, temperature, top-k, top-p, min-p, logprobs, and verifying draft tokens
    steps    which of a step's logits are sampled from, and each row's tokens
    grammar  the token mask for structured output

Of the backend, it may import compat, base and kv_cache.
"""
