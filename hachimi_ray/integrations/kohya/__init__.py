"""The launcher, which runs an unmodified training script of kohya's sd-scripts on the embeddings in a store.

`hooks` has everything that replaces kohya's code. Before training, `matching` finds each image's caption in the
store, and `encoder_check` compares it with kohya's tokens and encoders. During training, `feed` draws variants.
"""
