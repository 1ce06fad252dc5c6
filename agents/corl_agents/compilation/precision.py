"""The choice between bfloat16 and float32 for matrix products."""

import torch


def get_matmul_dtype(device: str | torch.device = "cpu") -> torch.dtype:
    """Return bfloat16 if `device` multiplies it natively, and otherwise float32, which is faster than emulation."""
    if torch.device(device).type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if is_native else torch.float32
