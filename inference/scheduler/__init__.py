"""The sequences of one pipeline, and what each step computes. It runs on the head.

- sequence: one choice of one request, and its states.
- scheduler: owns the sequences, admits them, and makes the steps.
- chunking: how much of which prompts a prefill step takes.
- batching: which sequences decode together, and the memory that takes.
- fairness: how tenants share the places, the memory and the steps.
- memory: keeps the pipeline's leases ahead of its sequences.

It imports only inference.core.
"""
