"""Starts, replaces and ends the actors of one Ray engine."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import keras

from keras_fed import backends
from keras_fed.engines.ray import cluster
from keras_fed.engines.ray.actor import Actor
from keras_fed.errors import EngineError, SettingWarning

PATIENCE = 300  # seconds that an actor may wait for resources, for example while a cluster grows


@dataclasses.dataclass
class PooledActor:
    """One actor of a pool."""

    handle: Any
    model: Any = None  # the last `Shipment` that it was sent


class Pool:
    """Actors that are started when they are first needed, and kept from round to round."""

    def __init__(self, address: str | None, size: int | None, needs: Mapping[str, float]) -> None:
        self._address, self._size, self._needs = address, size, {name: n for name, n in needs.items() if n}
        self._members: list[PooledActor] = []
        self._job = None

    def members(self) -> list[PooledActor]:
        """Returns the actors, after starting them if need be."""
        ray = cluster.connect(self._address)
        if not self._members or self._job != self._identity(ray):  # Ray may have been shut down and started again
            self._members, self._job = [], self._identity(ray)
            self._members = self._started(ray, self._count(ray))
        return self._members

    def replace(self, member: PooledActor) -> None:
        """Starts a new actor in place of one that has died."""
        ray = cluster.library()
        ray.kill(member.handle)
        member.handle, member.model = self._started(ray, 1)[0].handle, None

    def close(self) -> None:
        ray = cluster.library()
        for member in self._members if ray.is_initialized() and self._job == self._identity(ray) else ():
            ray.kill(member.handle)
        self._members = []

    @staticmethod
    def _identity(ray: Any) -> Any:
        """Returns a value that changes when Ray is shut down and started again."""
        context = ray.get_runtime_context()
        return context.get_job_id(), context.get_node_id()

    def _count(self, ray: Any) -> int:
        """Returns how many actors to start. Raises or warns if the cluster has no room for them."""

        def room(resources: Mapping[str, float]) -> int:
            return min(int(resources.get(name, 0) / n + 1e-9) for name, n in self._needs.items())

        total = sum(room(node["Resources"]) for node in ray.nodes() if node["Alive"])
        count = self._size or total or 1
        if total < count:
            shortage = f"The Ray cluster has room for {total} actors with {self._needs} each, and {count} are needed."
            if not cluster.may_grow():
                raise EngineError(f"{shortage} Lower `workers` or the resources of each, or add nodes.")
            # Actors that wait for a place are what makes an autoscaler add nodes.
            warnings.warn(
                f"{shortage} Waiting up to {PATIENCE} s for it to grow. If it has no autoscaler, lower `workers` or "
                "the resources of each, or add nodes.",
                SettingWarning,
                stacklevel=2,
            )
        return count

    def _started(self, ray: Any, count: int) -> list[PooledActor]:
        """Starts actors, and returns them once all are ready."""
        resources = dict(self._needs)
        cpus, gpus = resources.pop("CPU"), resources.pop("GPU", 0)
        # These are set before Keras and its framework are imported. The driver may have taken its backend from a file
        # or from code, and the cluster's own environment may name another.
        environment = {"KERAS_BACKEND": keras.backend.backend()}
        environment |= backends.active().processes.environment(has_gpu=bool(gpus))
        kind = ray.remote(
            num_cpus=cpus,
            num_gpus=gpus,
            resources=resources,
            scheduling_strategy="SPREAD",
            runtime_env={"env_vars": environment},  # Ray itself hides GPUs only from an actor that asks for some
        )(Actor)
        members = [PooledActor(kind.remote(math.ceil(cpus))) for _ in range(count)]
        checks = [member.handle.ready.remote() for member in members]
        ready, late = ray.wait(checks, num_returns=count, timeout=PATIENCE)
        try:
            ray.get(ready)
        except ray.exceptions.RayError as error:
            raise EngineError(
                f"An actor could not start. Every node needs keras_fed and the same Python packages. Ray said: {error}"
            ) from error
        if late:
            for member in members:  # otherwise they would hold resources, and an autoscaler would keep adding nodes
                ray.kill(member.handle)
            raise EngineError(
                f"{len(late)} of {count} actors found no place within {PATIENCE} s. Close other engines that hold the "
                "cluster's resources, lower `workers`, or add nodes."
            )
        return members
