"""Quantization of any nn.Module: one file a method, and calibration."""
