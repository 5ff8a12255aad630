"""Throwaway QEMU guests with real systemd and Docker, and a model of GB10 memory."""
