"""Proving that the GPU computes NVFP4 correctly and at speed."""
