"""A program for test_ray: two nodes on loopback, one of which dies in the middle of a job."""

import itertools
import sys
from pathlib import Path

import ray
from ray._private.node import Node
from ray.cluster_utils import Cluster

import refold
from refold.write import plan
from refold.write.journal import Done

source, destination = map(Path, sys.argv[1:])
plan.TILE_BYTES = 4096
# That server is the dashboard, which asks the clouds' metadata addresses even when it is off.
Node.start_api_server = lambda *arguments, **options: None
node = {"num_cpus": 1, "object_store_memory": 2**27, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
try:
    doomed = cluster.add_node(**node)
    ray.init(cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
    outcomes, add = itertools.count(), Done.add

    def kill_midway(done, outcome):
        if next(outcomes) == 100:
            cluster.remove_node(doomed, allow_graceful=False)
            print("killed midway")
        add(done, outcome)

    Done.add = kill_midway
    refold.convert(source, destination, to="meta", tp=2, dtype="f32", ray=cluster.address)
finally:
    ray.shutdown()
    cluster.shutdown()
