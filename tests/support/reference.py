"""The models as the papers write them, in mpmath. It shares no arithmetic with the product."""

from mpmath import mp, mpf


def reference_output(model, sequence, digits=60):
    """The output for one sequence of vectors, whose entries are decimal strings or floats."""

    def read(array):
        return [read(x) for x in array] if isinstance(array, list) else mpf(str(array))

    with mp.workdps(digits):
        X = read([list(token) for token in sequence])
        pooled = []
        for W, b in zip(*(read(p.strings().tolist()) for p in (model.W, model.b)), strict=True):
            a = [mp.fdot(row, X[-1]) + bias for row, bias in zip(W, b, strict=True)]
            odds = [mp.exp(mp.fdot(x, a)) for x in X]
            pooled += [mp.fdot(odds, column) / mp.fsum(odds) for column in zip(*X, strict=True)]
        if model.kind == "attention":
            v = read(model.v.strings().ravel().tolist())
            return mp.fdot(pooled, v) + read(model.offset.strings().tolist())
        columns = read(model.A.strings().reshape(len(pooled), -1).T.tolist())
        hidden = [max(mp.fdot(pooled, column), 0) for column in columns]
        return mp.fdot(hidden, read(model.w.strings().tolist()))
