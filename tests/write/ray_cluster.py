"""A program for test_ray: two nodes on loopback, one of which dies in the middle of a job."""

import sys
import threading
import time
from pathlib import Path

import ray
from ray._private.node import Node
from ray.cluster_utils import Cluster

import refold
from refold.write import plan
from refold.write.destination import work_folder

source, destination = map(Path, sys.argv[1:])
plan.TILE_BYTES = 4096
# That server is the dashboard, which asks the clouds' metadata addresses even when it is off.
Node.start_api_server = lambda *arguments, **options: None
node = {"num_cpus": 1, "object_store_memory": 2**27, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
try:
    doomed = cluster.add_node(**node)
    ray.init(cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
    journal = work_folder(destination) / "journal.json"

    def kill_midway():
        while not journal.exists():
            time.sleep(0.001)
        cluster.remove_node(doomed, allow_graceful=False)
        print("killed midway" if not destination.exists() else "killed too late")

    killer = threading.Thread(target=kill_midway, daemon=True)
    killer.start()
    refold.convert(source, destination, to="meta", tp=2, dtype="f32", ray=cluster.address)
    killer.join()
finally:
    ray.shutdown()
    cluster.shutdown()
