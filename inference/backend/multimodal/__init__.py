"""Images, video and audio: from their files to the side inputs that a step passes to a model.

    audio_files    decodes, encodes and resamples audio
    video_files    samples a video's frames, with video_reader as its child process
    processor      runs the model's processor, at the ingress and on the head
    encoder_cache  runs an encoder once for each file, and predicts its memory
    inputs         assembles each step's side inputs from the encoder's outputs

Of the backend, it may import compat, base, kv_cache and sampling.
"""
