"""Graph in, graph out: batching, differentiation and simplification. Every pass is pure."""
