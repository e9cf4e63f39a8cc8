"""Devices, CUDA graphs, weights and memory. No imports here, so that `memory` loads no torch."""
