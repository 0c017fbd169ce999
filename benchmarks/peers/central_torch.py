"""NOT federated: one plain model.fit on Keras's PyTorch backend, over all the batches of each cohort."""

import common


def main():
    args = common.parser().parse_args()
    meter = common.Meter("central on PyTorch", args)
    work = common.load(args.workload, args.rows)
    cohorts = [[b for c in work.cohort(index) for b in common.batches(work, c)] for index in range(args.rounds)]
    model = work.compile(common.build(work))

    meter.start()
    for batches in cohorts:
        model.fit((batch for batch in batches), steps_per_epoch=len(batches), shuffle=False, verbose=0)
        meter.lap(lambda: common.probe_loss(work, model))
    meter.report()


if __name__ == "__main__":
    main()
