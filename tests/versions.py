"""Marks for the tests of what older releases of PyTorch lack."""

import importlib

import pytest
import torch


def has(module, name):
    return hasattr(importlib.import_module(module), name)


def needs(present, what):
    return pytest.mark.skipif(not present, reason=f"torch {torch.__version__} has no {what}")


needs_fsdp2 = needs(torch.__version__ >= "2.6", "public fully_shard")
needs_edges = needs(hasattr(torch.autograd.graph.Node, "_input_metadata"), "passes from a node")
needs_use_counts = needs(has("torch._C", "_storage_Use_Count"), "count of a storage's users")
needs_selective_checkpoints = needs(
    has("torch.utils.checkpoint", "create_selective_checkpoint_contexts"), "selective checkpoints"
)
needs_saved_data = needs(hasattr(torch._C._autograd.SavedTensor, "unpack_hook"), "packed data")
