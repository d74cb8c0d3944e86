"""Training on several workers, on TensorFlow's collectives.

Every worker runs the same script and holds all the variables. It computes only its own shards
of each batch, and repeats the optimizer's update.
"""

from multi_gpu.cluster.cluster import Cluster
from multi_gpu.cluster.errors import ClusterError, DifferentDataWarning, DriftWarning
from multi_gpu.cluster.membership import current_cluster, is_chief, join_cluster, report_failure

__all__ = [
    "Cluster",
    "ClusterError",
    "DifferentDataWarning",
    "DriftWarning",
    "current_cluster",
    "is_chief",
    "join_cluster",
    "report_failure",
]
