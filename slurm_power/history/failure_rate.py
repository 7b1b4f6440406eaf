"""Estimates the failure rate of GPUs under jobs, from which the job wrapper sets its checkpoint interval. No I/O."""

# Meta's RSC-1 cluster: 6.5 failures in 1,000 days of an eight-GPU node (arXiv 2410.21680).
DEFAULT_GPU_S_PER_FAILURE = 1000 * 8 * 86_400 / 6.5


def failure_rate_per_gpu_s(failures: int = 0, gpu_s: float = 0) -> float:
    """The default counts as one more failure and its time, so it dominates at first and fades as the history grows."""
    return (failures + 1) / (gpu_s + DEFAULT_GPU_S_PER_FAILURE)
