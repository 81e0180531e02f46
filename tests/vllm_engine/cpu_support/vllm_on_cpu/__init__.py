"""For tests only: PyTorch in place of the C++ kernels that the CUDA wheel of vLLM lacks."""
