"""A compiled function that knows how often its Python has run."""

import itertools

import plait


class Counting:
    def __init__(self, fn, **options):
        tickets = self.tickets = itertools.count()

        def counted(*args):
            next(tickets)
            return fn(*args)

        self.compiled = plait.compile(counted, "aten", **options)

    def __call__(self, *args):
        return self.compiled(*args)

    def runs(self):
        """Return the number of runs. It can be asked for once."""
        return next(self.tickets)
