"""Joins a running Ray, or starts one that stays on this machine.

Every private name of Ray that keras_fed uses is in this module.
"""

import contextlib
import importlib
import logging
import os
import socket
import urllib.parse
from collections.abc import Iterator
from typing import Any

from keras_fed.errors import EngineError, gist, require

_NO_CALLS_OUT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: without it Ray swaps 127.0.0.1 for a routable address
}


def library() -> Any:
    return require("ray", "ray", "The Ray engine")


def connect(address: str | None) -> Any:
    """Returns the `ray` module, connected to `address`, to a Ray that runs here, or else to a new one."""
    ray = library()
    if ray.is_initialized():
        return ray
    address = address or os.environ.get("RAY_ADDRESS") or _running_here() or "local"
    if address != "local":
        try:
            ray.init(address=address, logging_level=logging.WARNING)
            return ray
        except ConnectionError as error:
            raise EngineError(
                f"No Ray answers at {address!r} ({gist(error)}). Start it with `ray start --head`, or pass "
                'address="local" to get a new one on this machine.'
            ) from error
    with confined():
        ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", logging_level=logging.WARNING)
    return ray


def _running_here() -> str | None:
    """Returns the address of a Ray on this machine that accepts connections, or None.

    It tries that of the last `ray start`, and then those of running processes. Ray's own search, `address="auto"`, also
    takes a Ray that was killed and left its address behind, or one in another network namespace, and waits seven
    minutes for it.
    """
    services = library()._private.services
    for address in filter(None, [services.find_bootstrap_address(None), *sorted(services.find_gcs_addresses())]):
        parts = urllib.parse.urlsplit(f"//{address}")
        with contextlib.suppress(OSError), socket.create_connection((parts.hostname, parts.port or 0), timeout=5):
            return address
    return None


def may_grow() -> bool:
    """Returns whether the cluster might get more nodes. A Ray that this process has started for itself does not.

    Any other cluster is assumed to, since only some of Ray's autoscalers report their limits.
    """
    node = library()._private.worker._global_node
    return node is None or not node.is_head()


@contextlib.contextmanager
def confined() -> Iterator[None]:
    """Makes a Ray that is started in this context listen only on loopback, and call no other machine.

    Two of Ray's internals are replaced meanwhile, since it has no option for either. If one is gone, this raises an
    AttributeError before Ray starts.
    """
    constants, node = (importlib.import_module(f"ray._private.{name}") for name in ("ray_constants", "node"))
    before = {name: os.environ[name] for name in _NO_CALLS_OUT if name in os.environ}
    with (
        # Ray has read this from the environment on import, so the variable reaches only the processes that it starts.
        _replaced(constants, "ENABLE_RAY_CLUSTER", False),
        # The API server starts even without the dashboard, and asks cloud metadata addresses even with statistics
        # off. Nothing of ours needs it.
        _replaced(node.Node, "start_api_server", lambda *args, **kwargs: None),
    ):
        os.environ.update(_NO_CALLS_OUT)
        try:
            yield
        finally:  # Ray sets variables of its own meanwhile, which must stay
            for name in _NO_CALLS_OUT:
                os.environ.pop(name, None)
            os.environ.update(before)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
