"""Quantization and calibration for any nn.Module, with one file per method."""
