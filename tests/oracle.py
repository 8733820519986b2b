"""What the lookup and the optimizers must compute: NumPy, float64, one id at a time. Imports nothing of the product."""

from collections import defaultdict

import numpy as np
from numpy.linalg import norm

DEFAULTS = {"lr": 0.01, "eps": 1e-8, "betas": (0.9, 0.999), "momentum": 0.9, "eta": 0.001, "weight_decay": 0.0}


class Table:
    def __init__(self, weight, pooling="sum", padding_idx=None):
        self.weight, self.pooling, self.padding_idx = weight, pooling, padding_idx
        self.steps = 0
        self.state = defaultdict(lambda: defaultdict(float))  # row -> name -> value


def terms(features, indices, offsets, weights, batch_sizes, pooled):
    """The output's size, and for each id that reads a row: (table, row, position, where it goes, 1 / L, weight)."""
    T = len(features)
    dims = [table.weight.shape[1] for table in features]
    B = (len(offsets) - 1) // T
    starts = {}
    if batch_sizes is None:
        size = B * sum(dims)
        for t in range(T):
            starts[t] = [b * sum(dims) + sum(dims[:t]) for b in range(B)]
    else:
        size = 0
        for rank in range(len(batch_sizes[0])):
            for t in range(T):
                starts.setdefault(t, []).extend(size + j * dims[t] for j in range(batch_sizes[t][rank]))
                size += batch_sizes[t][rank] * dims[t]

    found, bag = [], 0
    for t, table in enumerate(features):
        for start in starts[t]:
            members = [
                i for i in range(offsets[bag], offsets[bag + 1]) if not pooled or indices[i] != table.padding_idx
            ]
            for i in members:
                if 0 <= indices[i] < len(table.weight):
                    at = start if pooled else i * dims[t]
                    share = 1 / len(members) if table.pooling == "mean" else 1
                    found.append(
                        (table, indices[i], i, slice(at, at + dims[t]), share, 1 if weights is None else weights[i])
                    )
            bag += 1
    return size if pooled else len(indices) * dims[0], found


def lookup(size, found):
    output = np.zeros(size)
    for table, row, _, where, share, weight in found:
        output[where] += weight * share * table.weight[row]
    return output


def weight_grad(found, grad, N):
    result = np.zeros(N)
    for table, row, position, where, share, _ in found:
        result[position] = share * grad[where] @ table.weight[row]
    return result


def row_grads(table, calls, max_gradient=None):
    """row -> the sum of its gradients over `calls`, which are (terms, output gradient)."""
    sums = defaultdict(float)
    for found, grad in calls:
        grad = grad if max_gradient is None else grad.clip(-max_gradient, max_gradient)
        for owner, row, _, where, share, weight in found:
            if owner is table and row != table.padding_idx:
                sums[row] = sums[row] + weight * share * grad[where]
    return sums


def update(table, grads, name, **options):
    mode = "decoupled" if name.endswith(("Adam", "LAMB", "Lion")) else "l2"
    h = {**DEFAULTS, "weight_decay_mode": mode, "max_norm": None, **options}
    table.steps += 1
    for row, g in grads.items():
        w = RULES[name](table.weight[row].copy(), g, table.state[row], table.steps, h)
        table.weight[row] = w * h["max_norm"] / norm(w) if h["max_norm"] and norm(w) > h["max_norm"] else w


def _decays(h):
    """The coefficients of L2 and of decoupled decay."""
    return (h["weight_decay"], 0) if h["weight_decay_mode"] == "l2" else (0, h["weight_decay"])


def _sgd(w, g, s, k, h):
    return w - h["lr"] * (g + h["weight_decay"] * w)


def _adagrad(reduce):
    def rule(w, g, s, k, h):
        l2, decoupled = _decays(h)
        s["sum"] = s["sum"] + reduce((g + l2 * w) ** 2)
        rate = h["lr"] / (np.sqrt(s["sum"]) + h["eps"])
        return (1 - rate * l2 - h["lr"] * decoupled) * w - rate * g

    return rule


def _adam(reduce, layerwise):
    def rule(w, g, s, k, h):
        (l2, decoupled), (b1, b2) = _decays(h), h["betas"]
        g = g + l2 * w
        s["exp_avg"] = b1 * s["exp_avg"] + (1 - b1) * g
        s["exp_avg_sq"] = b2 * s["exp_avg_sq"] + (1 - b2) * reduce(g**2)
        r = s["exp_avg"] / (1 - b1**k) / (np.sqrt(s["exp_avg_sq"] / (1 - b2**k)) + h["eps"]) + decoupled * w
        return w - h["lr"] * r * (norm(w) / norm(r) if layerwise and norm(w) and norm(r) else 1)

    return rule


def _lars(w, g, s, k, h):
    l2, decoupled = _decays(h)
    below = norm(g) + l2 * norm(w)
    a = h["lr"] * (h["eta"] * norm(w) / below if norm(w) and below else 1)
    s["momentum_buffer"] = h["momentum"] * s["momentum_buffer"] + a * (g + l2 * w)
    return w - s["momentum_buffer"] - h["lr"] * decoupled * w


def _lion(w, g, s, k, h):
    b1, b2 = h["betas"]
    direction = np.sign(b1 * s["momentum"] + (1 - b1) * g)
    s["momentum"] = b2 * s["momentum"] + (1 - b2) * g
    return w - h["lr"] * (direction + h["weight_decay"] * w)


def _ftrl(w, g, s, k, h):
    sigma = (np.sqrt(s["n"] + g**2) - np.sqrt(s["n"])) / h["lr"]
    z = s["z"] = s["z"] + g - sigma * w
    n = s["n"] = s["n"] + g**2
    return (
        -(abs(z) > h["l1"]).astype(float) * (z - np.sign(z) * h["l1"]) / ((h["beta"] + np.sqrt(n)) / h["lr"] + h["l2"])
    )


def _counter(w, g, s, k, h):
    s["count"] = 1 + s["count"] * 2 ** (-(k - s["last"] if s["last"] else 1) / h["halflife"])
    s["last"] = k
    s["sum"] += np.mean(g**2)
    return w - h["lr"] * (h["weight_decay"] * h["halflife"] / s["count"] * w + g / (np.sqrt(s["sum"]) + h["eps"]))


RULES = {
    "SGD": _sgd,
    "Adagrad": _adagrad(np.asarray),
    "RowwiseAdagrad": _adagrad(np.mean),
    "Adam": _adam(np.asarray, False),
    "PartialRowwiseAdam": _adam(np.mean, False),
    "LAMB": _adam(np.asarray, True),
    "PartialRowwiseLAMB": _adam(np.mean, True),
    "LARS": _lars,
    "Lion": _lion,
    "FTRL": _ftrl,
    "CounterAdagrad": _counter,
}
