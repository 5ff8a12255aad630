"""Supervises LLM servers on an NVIDIA DGX Spark."""

__version__ = "0.1.0"
