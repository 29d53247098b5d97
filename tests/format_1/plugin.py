"""A researcher's method whose runs are in `results/` beside it. Their ids hash this file, so leave it as it is."""

from commem import ComMem


class Mine(ComMem):
    pass
