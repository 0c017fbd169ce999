"""A recording is a graph that computes what the code did, on any numbers, and it leaves no trace."""

import keras
import numpy as np
import pytest
import torch

from keras_fed.backends.torch.tracing.recorder import record

FIRST, SECOND = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")


def writes_through_views(x, w):
    y = torch.zeros(3, 4)
    column = y[:, 1]
    y[1:] = x[:2] * w.value[0]
    y.t()[1].add_(x[:, 0])
    return [y, column, x.clone().mul_(2).squeeze_().t_()]


def gradients(x, w):
    ids = (x * 2).long().clamp(-4, 4)
    picked = w.value[ids].sum(1) + torch.nn.functional.embedding(ids.abs(), w.value, padding_idx=1)[:, 0]
    loss = (picked * x).square().mean() + w.value.index_select(0, ids[0].abs()).tanh().sum() + w.value.norm()
    return [loss, *torch.autograd.grad(loss, w.value)]


def lists_of_tensors(x, w):
    parts = [x.clone(), x[0] * 3]
    torch._foreach_mul_(parts, torch.stack(torch._foreach_norm(parts)).sum())
    return [*parts, torch.nn.functional.one_hot(x.argmax(1), 4), *x.max(1), torch.full_like(x, 2.0)]


@pytest.mark.parametrize("function", [writes_through_views, gradients, lists_of_tensors])
def test_the_graph_gives_the_results_of_other_numbers(function):
    w = keras.Variable(np.arange(20, dtype="float32").reshape(5, 4) / 10)
    recorder, (x,) = record(lambda tensors: function(*tensors, w), [FIRST], [w])
    graph, (of_w,) = recorder.graph, recorder.graph.variables
    w.assign(w - 1)
    ours = graph.evaluate(list(graph.outputs.values()), {x: torch.tensor(SECOND), of_w: w.value.detach()})
    torch.testing.assert_close(ours, function(torch.tensor(SECOND), w))
    assert recorder.is_whole and not recorder.reads


def test_variables_gradients_and_generators_stay_as_they_were():
    w, seeds = keras.Variable(np.ones(4, "float32")), keras.random.SeedGenerator(3)

    def step(tensors):
        (tensors[0] * w.value * torch.rand(4) * keras.random.normal((4,), seed=seeds)).sum().backward()
        w.assign_add(w.value.grad)
        return []

    state = torch.get_rng_state()
    recorder, _ = record(step, [FIRST], [w, seeds.state])
    assert w.numpy().tolist() == [1] * 4 and w.value.grad is None and seeds.state.numpy().tolist() == [3, 0]
    assert torch.equal(torch.get_rng_state(), state)
    assert len(recorder.graph.final) == 2 and recorder.reads and not recorder.branches


@pytest.mark.parametrize("read", [bool, float, torch.Tensor.tolist, np.array, torch.nonzero])
def test_numbers_that_reach_python_are_noticed(read):
    for source, count in (lambda x: x.sum(), 1), (lambda x: torch.ones(()), 0):
        recorder, _ = record(lambda tensors, source=source: [read(source(*tensors))][:0], [FIRST], [])
        assert bool(recorder.reads) == count and len(recorder.branches) == count * (read in (bool, float))


def test_nothing_of_the_size_of_a_huge_table_is_computed():
    w = keras.Variable(torch.nn.Parameter(torch.zeros(()).expand(2**34, 4)))

    def step(tensors):
        ((w.value * 2)[tensors[0]].sum() + keras.ops.take(w, tensors[0], 0).sum() + w.value.square().sum()).backward()
        return [w.value.grad / w.value.grad.norm()]

    recorder, _ = record(step, [np.array([1, 2])], [w])
    assert recorder.graph.outputs[0].shape == (2**34, 4)
