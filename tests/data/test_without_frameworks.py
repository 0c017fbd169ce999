"""Data that is not TensorFlow's needs neither TensorFlow nor Keras, and is walked as `tf.nest` would walk it."""

import collections
import subprocess
import sys

import numpy as np
import pandas as pd

from keras_fed.data import trees
from tests.frameworks import tf
from tests.processes import ROOT

SCRIPT = """
import sys


class NotInstalled:
    def find_spec(self, name, path=None, target=None):
        if name in ("tensorflow", "keras"):
            raise ModuleNotFoundError(name)


sys.meta_path.insert(0, NotInstalled())

import numpy as np
import pandas as pd
import scipy.sparse

import keras_fed as kf
from keras_fed.core.task import Batching
from keras_fed.data import digest
from keras_fed.data.batches.batching import Batcher
from keras_fed.data.batches.packed_batches import PackedBatches
from keras_fed.data.batches.signature import Signature
from keras_fed.data.matching.inputs import Inputs

x, y = np.arange(1.0, 25).reshape(12, 2), np.arange(12) % 2
frame = pd.DataFrame({"site": list("abc") * 4, "p": x[:, 0], "q": x[:, 1], "y": y})
frame.to_csv(sys.argv[1], index=False)
populations = [
    kf.Clients.from_arrays(x, y, partitioner=kf.partition.Shards(3)),
    kf.Clients.from_arrays(list(x), y, client=frame["site"]),
    kf.Clients.from_arrays(scipy.sparse.csr_matrix(x), y, partitioner=kf.partition.IID(3)),
    kf.Clients.from_dataframe(frame, client="site", label="y"),
    kf.Clients.from_csv(sys.argv[1], client="site", label="y"),
]
inputs, batcher = Inputs(None, single=True), Batcher(Batching(3, sampler=kf.samplers.Random()))
for clients in populations:
    assert [part.describe()["examples"] for part in clients.split_examples(0.25)] == [9, 3]
    assert digest.of_population(clients)
    group = [batcher.of_examples(client, inputs.match(client, data), seed=0) for client, data in clients.items()]
    signature = Signature.from_plain(group[0].signatures()[0].covering(group[1].signatures()[0]).plain())
    packed = PackedBatches.pack(group, signature, signature.specs)
    assert packed.sizes.tolist() == [3, 1] * 3
    batches = [packed.arrays(number) for number in range(6)]
    assert [array.dtype for array in batches[0]] == [spec.dtype for spec in signature.arrays()]
    values = [array.ravel() for batch in batches for array in batch if array.dtype.kind == "f"]
    assert sorted(np.concatenate(values)) == x.ravel().tolist()
"""


def test_arrays_frames_sparse_matrices_and_files_are_partitioned_and_batched_without_tensorflow(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path / "sites.csv"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr[-2000:]


def test_nests_have_the_leaves_and_types_that_tensorflow_gives_them():
    pair = collections.namedtuple("Pair", "second first")
    nest = ({"b": [1, None], "a": "text"}, collections.OrderedDict(z=np.ones(2), y=pd.DataFrame()), pair(2, b"3"), ())
    assert list(map(id, trees.flatten(nest))) == list(map(id, tf.nest.flatten(nest)))
    assert repr(trees.map_leaves(id, nest)) == repr(tf.nest.map_structure(id, nest))
