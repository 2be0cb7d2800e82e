"""LoRA adapters, applied to a loaded model without changing or copying its weights.

formats  reads what mlx-lm and PEFT save, as updates by name
binding  finds each update's place in a model
layers   the modules that stand in those places while the adapter is active
pool     one stage's loaded adapters
trial    whether a model's forward uses all of an adapter

Of the backend, this package may import `checkpoint` and the layers below it.
"""
