"""Speculative decoding: propose draft tokens, and verify several in one trip round the ring.

- proposers: where draft tokens come from.
- draft_length: how many to verify in a step, and when to back off.
- decoder: makes verify steps, and rewinds past rejected tokens.
- sparse_prefill: a draft model's other use, to shorten a long prompt.

Draft models themselves are in inference.backend.drafts. It imports core and scheduler.
"""
