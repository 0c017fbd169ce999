"""The conformance suite on Ray and on workers. `tests/tff/test_engine.py` runs it on TFF."""

import pytest

import keras_fed as kf
from tests import methods, processes
from tests.engines.conformance import SCENARIOS, conforms
from tests.engines.http.stores import serving

pytestmark = pytest.mark.core


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_workers(tmp_path, name):
    make, options = SCENARIOS[name].make, {"custom_objects": methods.BY_NAME}
    with serving(tmp_path, {client: (make()[0], data, options) for client, data in make()[1].items()}) as store:
        conforms(store, name, store.clients(3))


def on_ray():
    with kf.engines.Ray(workers=2, num_cpus=0.5) as engine:
        for name in SCENARIOS:
            print(name, flush=True)
            conforms(engine, name)


@pytest.mark.slow
def test_ray():
    printed = processes.run(on_ray, prefix=processes.require(processes.LOOPBACK_ONLY), timeout=500)
    assert set(SCENARIOS) <= set(printed.splitlines())
