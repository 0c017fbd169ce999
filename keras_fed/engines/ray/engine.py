"""`kf.engines.Ray`: the settings of the engine."""

from __future__ import annotations

from collections.abc import Mapping

from keras_fed.client.trainer_cache import TrainerCache
from keras_fed.engines.contract import Engine, Runner
from keras_fed.engines.ray import cluster
from keras_fed.engines.ray.pool import Pool
from keras_fed.engines.ray.runner import RayRunner
from keras_fed.engines.secure.simulation import Simulation
from keras_fed.errors import ArgumentTypeError
from keras_fed.plumbing import checks


class Ray(Engine):
    """Runs clients on long-lived actors of a Ray cluster. It needs the extra `ray`.

    Actors start with the first round. They end with `close()`, at the end of a `with` block, or when the engine is
    garbage collected.

    Args:
        address: The cluster's address. By default, the Ray that is running here, or else a new one on this machine.
        workers: The number of actors. By default, as many as the cluster has room for. With more than that, the
            first round waits five minutes for the cluster to grow.
        num_cpus: Cores for each actor.
        num_gpus: GPUs for each actor, which may be a fraction. With 0, an actor sees none.
        resources: Ray's custom resources for each actor.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        workers: int | None = None,
        num_cpus: float = 1,
        num_gpus: float = 0,
        resources: Mapping[str, float] | None = None,
    ) -> None:
        if not isinstance(address, str | None) or not isinstance(resources, Mapping | None):
            raise ArgumentTypeError(
                f'`address` must be text such as "10.0.0.1:6379", and `resources` a dict. Received: {address!r} and '
                f"{resources!r}. The number of actors is `workers=`."
            )
        needs = {
            "CPU": checks.number("num_cpus", num_cpus, 0),
            "GPU": checks.number("num_gpus", num_gpus, 0, ends="[)"),
            **{name: checks.number(f"resources[{name!r}]", n, 0) for name, n in (resources or {}).items()},
        }
        self._pool = Pool(address, None if workers is None else checks.whole_number("workers", workers), needs)
        cluster.library()

    def close(self) -> None:
        """Ends the actors. A later round starts new ones."""
        self._pool.close()

    def __enter__(self) -> Ray:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _transport(self, runner: Runner) -> Simulation:
        return Simulation(runner)

    def _start(self, cache: TrainerCache) -> Runner:
        return RayRunner(cache, self._pool)
