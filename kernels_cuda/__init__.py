"""The CUDA sources of gpukde, read as package data."""
