"""The server's side of workers in web browsers. They have no model, so the store compiles their step for them.

These modules load TensorFlow, so they are imported only by a store that has `browser_origins`.
"""
