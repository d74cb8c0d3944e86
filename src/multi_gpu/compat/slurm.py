"""The parsers behind TensorFlow's Slurm resolver, which it does not export."""

from tensorflow.python.distribute.cluster_resolver import slurm_cluster_resolver


def expand_hosts(text: str) -> list[str]:
    """`n[9-10],m` as n9, n10 and m, in that order. Raises a ValueError."""
    return slurm_cluster_resolver.expand_hostlist(text)


def expand_task_counts(text: str) -> list[int]:
    """`2(x2),1` as 2, 2 and 1. Raises a ValueError."""
    return slurm_cluster_resolver.expand_tasks_per_node(text)
