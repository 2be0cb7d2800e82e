"""OpenAI's API, with the additions that vLLM's clients expect.

Of `node.api` it imports `common`, and `anthropic` for that dialect's shape of /v1/models.

- routes.py: the handlers of generation, embeddings and reranking.
- model_routes.py: /v1/models, /tokenize and /detokenize.
- output_options.py: response formats and tool choices, for both chat completions and responses.
- completion_base.py, chat.py, completions.py: chat and text completions, and the error shape.
- vllm_fields.py: the fields that other servers add to those two.
- responses_body.py, responses.py, response_store.py: the Responses API.
- retrieval.py: embeddings and reranking.
- audio_routes.py, audio.py, audio_stream.py: the audio handlers, their bodies, and streamed speech.
"""
