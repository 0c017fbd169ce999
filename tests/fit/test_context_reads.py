import keras_fed as kf
from keras_fed.fit import context_reads


def reads(callback):
    return tuple(map(sorted, context_reads.of(callback)))


def test_what_the_transform_takes_of_its_context_is_surely_read():
    class Direct(kf.callbacks.Callback):
        def transform_metrics(self, metrics, where):
            return {"round": where.round, "worst": where.clients["loss"].max()}

    assert reads(Direct()) == (["clients"], ["clients"])


def test_the_same_name_on_another_object_or_in_another_method_is_only_perhaps_read():
    class Base(kf.callbacks.Callback):
        def _norms(self, contexts):
            return [context.updates["norm"] for context in contexts]

    class Indirect(Base):
        def transform_metrics(self, metrics, context):
            return {"count": len(self.clients), "norms": self._norms([context])}

    assert reads(Indirect()) == ([], ["clients", "updates"])


def test_a_transform_of_the_metrics_alone_reads_nothing():
    assert reads(kf.callbacks.MetricsTransform(lambda metrics: metrics)) == ([], [])
