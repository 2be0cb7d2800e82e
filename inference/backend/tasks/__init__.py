"""Models that run whole on one node and answer jobs, rather than generate in a pipeline.

    loading      builds the TaskModel for a kind of model
    embedding    embedding models, and the base class that rerankers share
    reranking    cross-encoders and Qwen3-Reranker
    diffusion    diffusion language models, whose jobs are blocks of a reply
    speech       transcription, speech synthesis, speech enhancement and spoken dialogue

Of the backend, it may import every package but worker, loader and gateway.
"""
