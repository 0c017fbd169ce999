"""The server's side of workers in web browsers. They have no model, so the store compiles their step for them."""
