"""The models that propose draft tokens for speculative decoding. They run on the head.

    loading      the DraftRunner protocol, and which kind of draft a folder holds
    draft_model  a small language model, which also scores tokens for sparse prefill
    heads        drafters that read the target's hidden states, which are kept here until they do
    head_runners the ways to run one: as a batch, a sequence at a time, or on the target's KV

Of the backend, it may import `probe` and the layers below it.
"""
