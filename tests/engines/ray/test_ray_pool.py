"""Where actors are placed and what they see, on a real Ray that has nothing but loopback."""

import os
import pathlib
import tempfile
import warnings

import pytest

from keras_fed.engines.ray import cluster, pool
from keras_fed.errors import EngineError, SettingWarning
from tests import processes
from tests.frameworks import BACKEND


def on_a_cluster_that_grows():
    import ray.cluster_utils

    # What keeps the framework from taking all of a GPU's memory. PyTorch never does.
    sparing, value = {"jax": ("XLA_PYTHON_CLIENT_PREALLOCATE", "false")}.get(
        BACKEND, ("TF_FORCE_GPU_ALLOW_GROWTH", "true" if BACKEND == "tensorflow" else None)
    )

    class Probe:
        """Stands in for the actor, which would take seconds to import TensorFlow."""

        def __init__(self, *_):
            self._seen = os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get(sparing)

        def ready(self):
            return self._seen

    def seen_by(actors):
        return ray.get([member.handle.ready.remote() for member in actors.members()])

    def add_node(**resources):
        nodes.add_node(node_ip_address="127.0.0.1", include_dashboard=False, object_store_memory=2**27, **resources)

    pool.Actor = Probe
    for name in "CUDA_VISIBLE_DEVICES", sparing:
        os.environ.pop(name, None)
    with cluster.confined():
        nodes = ray.cluster_utils.Cluster()
        try:
            add_node(num_cpus=0, num_gpus=0)
            with warnings.catch_warnings():  # the warning of a shortage brings a node, as an autoscaler would
                warnings.simplefilter("ignore")
                warnings.simplefilter("always", SettingWarning)
                warnings.showwarning = lambda *_: add_node(num_cpus=3, num_gpus=1)
                sharing = pool.Pool(None, 2, {"CPU": 1, "GPU": 0.5})  # which finds the cluster among the processes
                assert seen_by(sharing) == [("0", value)] * 2
            ((visible, _),) = seen_by(pool.Pool(nodes.address, 1, {"CPU": 1, "GPU": 0}))
            assert visible in ("-1", "")  # an older Ray writes the second itself
            pool.PATIENCE = 0.1
            with (
                pytest.warns(SettingWarning, match="room for 0 actors.*Waiting"),
                pytest.raises(EngineError, match="1 of 1 actors found no place"),
            ):
                pool.Pool(nodes.address, None, {"CPU": 9}).members()
        finally:
            ray.shutdown()
            nodes.shutdown()
    print("done")


@pytest.mark.slow
def test_actors_wait_for_a_cluster_to_grow_and_see_only_their_gpus():
    assert "done" in processes.run(on_a_cluster_that_grows, prefix=processes.require(processes.LOOPBACK_ONLY))


def after_a_killed_ray():
    with tempfile.TemporaryDirectory() as folder:  # pytest's folders are too deep for Ray's sockets
        os.environ["RAY_TMPDIR"] = folder
        (left_behind := pathlib.Path(folder, "ray/ray_current_cluster")).parent.mkdir()
        left_behind.write_text("127.0.0.1:6379")
        ray = cluster.connect(None)
        print("its own" if not cluster.may_grow() else "joined")
        ray.shutdown()


@pytest.mark.slow
def test_the_address_that_a_killed_ray_left_behind_is_passed_over():
    assert "its own" in processes.run(
        after_a_killed_ray, prefix=processes.require(processes.LOOPBACK_ONLY), timeout=200
    )
