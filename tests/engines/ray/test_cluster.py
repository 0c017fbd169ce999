"""The private names of Ray that `cluster.py` relies on, and what it does with them. No Ray is started here."""

import inspect
import os
import pkgutil

import pytest

from keras_fed.engines.ray import cluster


@pytest.mark.parametrize(
    "name",
    [
        "ray_constants.ENABLE_RAY_CLUSTER",
        "node.Node.start_api_server",
        "node.Node.is_head",
        "worker._global_node",
        "services.find_bootstrap_address",
        "services.find_gcs_addresses",
    ],
)
def test_ray_still_has(name):
    pkgutil.resolve_name(f"ray._private.{name}")


@pytest.mark.parametrize(
    "user, text",
    [
        ("worker.init", '"_node_ip_address"'),
        ("services.get_node_ip_address", "ray_constants.ENABLE_RAY_CLUSTER"),
        ("node.Node.start_head_processes", "self.start_api_server("),
        ("ray_constants", '"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"'),
    ],
)
def test_ray_still_goes_by(user, text):
    """A name that is there but no longer used would let Ray leave loopback without any error."""
    assert text in inspect.getsource(pkgutil.resolve_name(f"ray._private.{user}"))


def test_confinement_ends_with_its_context_even_after_an_error(monkeypatch):
    constants, node = (pkgutil.resolve_name(f"ray._private.{name}") for name in ("ray_constants", "node.Node"))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "as the user set it")
    before = constants.ENABLE_RAY_CLUSTER, node.start_api_server, dict(os.environ)
    with pytest.raises(KeyError), cluster.confined():
        assert not constants.ENABLE_RAY_CLUSTER and node.start_api_server is not before[1]
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        raise KeyError
    assert (constants.ENABLE_RAY_CLUSTER, node.start_api_server, dict(os.environ)) == before


def test_confinement_raises_if_it_cannot_take_effect(monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with pytest.raises(AttributeError, match="start_api_server"), cluster.confined():
        pytest.fail("Ray would have been started")
