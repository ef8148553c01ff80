"""The real kohya sd-scripts and musubi-tuner, on tiny random models."""
