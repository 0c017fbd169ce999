"""The round: sample, hand to the engine, apply, report. Not public."""
