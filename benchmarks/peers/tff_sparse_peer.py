"""TensorFlow Federated by hand, for clicks: federated_select down, a sparse aggregation up.

The Keras model cannot be used. Its forward pass is written again, over the selected rows.
"""

import common
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff


def build_round(work, weights, data_spec, slots, broadcast):
    """One round. Every client works on `slots` rows of the table."""
    rows, width = weights[0].shape
    table_type = tff.TensorType(np.float32, (rows, width))
    dense_type = tff.to_type([tff.TensorType(np.float32, w.shape) for w in weights[1:]])
    data_type = tff.SequenceType(tff.types.tensorflow_to_type(data_spec))

    @tff.tensorflow.computation(data_type)
    def choose_keys(data):
        ids = data.reduce(tf.zeros([0], tf.int32), lambda seen, b: tf.concat([seen, tf.reshape(b[0], [-1])], 0))
        keys = tf.sort(tf.unique(ids).y)
        # federated_select needs a static count: repeat the last key. Its copies get no gradient.
        return tf.ensure_shape(tf.concat([keys, tf.fill([slots - tf.size(keys)], keys[-1])], 0), [slots])

    @tff.tensorflow.computation(table_type, np.int32)
    def select(table, key):
        return tf.gather(table, key)

    @tff.tensorflow.computation
    @tf.function
    def train(keys, received, dense, data):
        mine = tf.gather(received, keys) if broadcast else received.batch(slots).get_single_element()
        start = [tf.reshape(mine, [slots, width]), *dense]
        local, count = start, 0.0
        for ids, y in iter(data):
            at = tf.reshape(tf.searchsorted(keys, tf.reshape(ids, [-1])), tf.shape(ids))
            with tf.GradientTape() as tape:
                tape.watch(local)
                table, w1, b1, w2, b2 = local
                pooled = tf.reduce_mean(tf.gather(table, at), 1)
                logits = tf.nn.relu(pooled @ w1 + b1) @ w2 + b2
                loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(y, logits))
            steps = [work.learning_rate * tf.convert_to_tensor(g) for g in tape.gradient(loss, local)]
            local = [w - tf.reshape(step, w.shape) for w, step in zip(local, steps, strict=False)]
            count += tf.cast(tf.shape(y)[0], tf.float32)
        deltas = [count * (new - old) for new, old in zip(local, start, strict=False)]
        return (keys, deltas[0]), deltas[1:], count

    def sparse_sum(slices):
        """Collects (row ids, rows) pairs; the server adds them to the table in one scatter."""
        pair = tff.to_type((tff.TensorType(np.int32, [None]), tff.TensorType(np.float32, [None, width])))
        empty = tff.tensorflow.computation(
            lambda: (
                tf.compat.v1.placeholder_with_default(tf.zeros([0], tf.int32), [None]),
                tf.compat.v1.placeholder_with_default(tf.zeros([0, width]), [None, width]),
            )
        )
        join = tff.tensorflow.computation(
            lambda a, b: (tf.concat([a[0], b[0]], 0), tf.concat([a[1], b[1]], 0)), pair, pair
        )
        return tff.federated_aggregate(slices, empty(), join, join, tff.tensorflow.computation(lambda a: a, pair))

    @tff.tensorflow.computation
    def apply(table, dense, slices, deltas, count):
        table = tf.tensor_scatter_nd_add(table, slices[0][:, None], slices[1] / count)
        return table, [w + delta / count for w, delta in zip(dense, deltas, strict=False)]

    @tff.federated_computation(
        tff.FederatedType(table_type, tff.SERVER),
        tff.FederatedType(dense_type, tff.SERVER),
        tff.FederatedType(data_type, tff.CLIENTS),
    )
    def one_round(table, dense, data):
        keys = tff.federated_map(choose_keys, data)
        if broadcast:
            received = tff.federated_broadcast(table)
        else:
            received = tff.federated_select(keys, tff.federated_value(rows, tff.SERVER), table, select)
        out = tff.federated_map(train, (keys, received, tff.federated_broadcast(dense), data))
        sums = sparse_sum(out[0]), tff.federated_sum(out[1]), tff.federated_sum(out[2])
        return tff.federated_map(apply, (table, dense, *sums))

    return one_round


def main():
    cli = common.parser(["clicks"])
    cli.add_argument("--broadcast", action="store_true", help="send the whole table down; only the way up is sparse")
    cli.add_argument("--concurrency", type=int, default=2)
    args = cli.parse_args()
    meter = common.Meter("tff_sparse", args)
    work = common.load(args.workload, args.rows)
    data = {client: common.dataset(work, client) for client in common.sampled(work, args.rounds)}
    slots = max(len(np.unique(x)) for x, _ in work.clients)
    model = common.build(work)
    table, *dense = weights = model.get_weights()

    tff.backends.native.set_sync_local_cpp_execution_context(max_concurrent_computation_calls=args.concurrency)
    one_round = build_round(work, weights, next(iter(data.values())).element_spec, slots, args.broadcast)

    meter.start()
    for index in range(args.rounds):
        table, dense = one_round(table, dense, [data[client] for client in work.cohort(index)])
        meter.lap(lambda: common.probe_loss(work, model, [table, *dense]))
    meter.report()


if __name__ == "__main__":
    main()
