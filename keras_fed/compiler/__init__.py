"""Turns a Keras model into a program for clients, which runs on just the rows that they read. Not public."""
