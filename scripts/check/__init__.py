"""Correctness checks that are too slow for the test suite, or that need more than it has.

Each exits with a nonzero status if it fails. Run one as `python -m scripts.check.NAME --help`.

- `architectures`: every architecture, when split, gives the tokens of mlx-lm or mlx-vlm.
- `transformers_parity`: checkpoints saved by transformers give PyTorch's logprobs.
- `peft_parity`: so do adapters saved by PEFT.
- `experts`: a trained mixture of experts gives mlx-lm's text on two nodes.
- `offload`: every mixture of experts gives those tokens with most of its experts on disk.
- `media`: trained embedding, reranking, speech and vision models give the expected results.
- `speech`: Whisper understands what a trained speech model says.
- `tool_calls`: a trained model calls a tool and uses its result, in each dialect.
- `memory`: a lease covers MLX's measured peak, without much excess.
- `long_context`: two nodes stay within their leases on a 100,000-token prompt.
- `requests`: a running node answers a file of unusual requests with the expected statuses.
"""
