"""Solvers for equations in one real vector, and their derivatives by the implicit function theorem.

Each solver emits ordinary loops for one example. Batching and back ends treat them as any other.
"""
