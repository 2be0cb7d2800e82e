"""LoRA adapters, applied to a loaded model without changing or copying its weights.

`formats` reads what mlx-lm and PEFT save as updates by name, `binding` finds each update's place in
a model, and `layers` has the modules that stand in those places while the adapter is active.
`pool` holds one stage's adapters, and `trial` proves that a model's forward uses an adapter.
"""
