"""The messages between a store and its workers, which both sides read and write."""
