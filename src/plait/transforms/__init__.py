"""Pure passes from graph to graph: batching, differentiation and simplification.

These conventions hold throughout the package.

- A graph is *flat* if it holds only primitives. `simplify` makes it so, by expanding composite ops.
- `Flags` is a tuple with one bool for each input, or each output, of a graph. `wrt` flags the
  inputs to differentiate with respect to, and `of` the outputs to differentiate.
- A function that *emits* adds nodes to the current builder, and returns their results.
- An *example* is one position along the batch axis of a `vmap`.
"""
