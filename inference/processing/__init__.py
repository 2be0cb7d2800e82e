"""Text in and out: from a request to prompt tokens, and from output tokens to a reply.

Input:
    input_processor   validates a request and makes one EngineRequest for each choice
    tokenizer         encodes, decodes and renders chats
    chat_template     probes a model's chat template, and renders any conversation through it
    history           rewrites messages into the forms that a template accepts
    escaping          keeps message text from being tokenized as control tokens
    multimodal        places the tokens of images, video and audio in a prompt
    infill            writes a fill-in-the-middle prompt in a code model's own tokens
    grammar           builds the grammar for structured output and forced tool calls
    diffusion         the defaults of a diffusion model's requests, and the options it refuses
    schemas           checks a JSON schema, or relaxes it to what can be enforced
Output:
    output_processor  turns one choice's tokens into text, reasoning and tool-call events
    detokenizer       incremental detokenization and stop strings
    reply_parser      splits a reply into reasoning, content and tool calls, as it streams
    call_parser       reads the tool calls, in each model's format
    call_arguments    rewrites a call's JSON or XML arguments as typed JSON
    scanner           the cursor over streamed text that those two share
    thinking_budget   closes a reply's reasoning when its budget is spent
    reply_format      the markers with which a model writes reasoning and tool calls
About a model:
    model_config      translates a transformers config.json for MLX's models
    model_card        context length, end tokens and default sampling parameters
Audio:
    speech_chunks     splits long audio and text into short jobs

Of `inference`, it imports only `core`. It never imports MLX.
"""
