"""A slow numpy definition of each operation of `cpu-1`. The kernels must equal them bit for bit."""

import ml_dtypes  # noqa: F401
import numpy as np

f32 = np.float32
GROUP, LONG_GROUP, PAGE, STRIPES = 32, 128, 16, 8


def fma(a, b, c):
    """Rounds once. Only a float64 sum that lands on a tie could round twice, so it moves toward its error."""
    product = np.multiply(a, b, dtype=np.float64)
    total = np.asarray(product + c)
    ties = total.view(np.int64) & (2**29 - 1) == 2**28
    if ties.any():
        part = total - product
        error = (product - (total - part)) + (c - part)
        np.nextafter(total, np.copysign(np.inf, error), out=total, where=ties & (error != 0))
    return total.astype(f32)


def rounded(x, dtype):
    return x.astype(dtype).astype(f32)


def float8(x):
    return rounded(np.clip(x, -448, 448), "float8_e4m3fn")


def padded(x, multiple):
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % multiple)])


def exp(x):
    inside = np.maximum(x, f32(-61))
    biased = f32(1.5 * 2**23 + 127)
    n = fma(inside, f32(1 / np.log(2)), biased) - biased
    high = f32(float.fromhex("0x1.62e4p-1"))
    r = fma(n, -f32(np.log(2) - np.float64(high)), fma(n, -high, inside))
    p = np.zeros_like(r)
    for term in (
        "0x1.0fa7ecp-7",
        "0x1.573aaep-5",
        "0x1.555a6cp-3",
        "0x1.fffdc4p-2",
        "0x1.fffff6p-1",
        "0x1p0",
    ):
        p = fma(p, r, f32(float.fromhex(term)))
    return np.where(x < -60, f32(0), np.ldexp(p, n.astype(int)))


def row_sum(a, b):
    """Sum the products in 16 chains, and then in a tree that adds the far halves first."""
    a, b = padded(a, 16), padded(np.broadcast_to(f32(b), a.shape), 16)
    lanes = np.zeros((*a.shape[:-1], 16), f32)
    for i in range(0, a.shape[-1], 16):
        lanes = fma(a[..., i : i + 16], b[..., i : i + 16], lanes)
    for half in (8, 4, 2, 1):
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes


def chain(x, weights, dtype):
    """Return x @ weights.T. In bfloat16 the input is rounded too, and each pair's odd element is first."""
    pairs = dtype == "bfloat16"
    x, weights = padded(rounded(x, dtype) if pairs else x, 2), padded(rounded(weights, dtype), 2)
    total, columns = np.zeros((*x.shape[:-1], len(weights)), f32), weights.T.copy()
    for k in range(x.shape[-1]):
        a, b = x[..., k ^ pairs, None], columns[k ^ pairs]
        # A product of two bfloat16 is exact in float32.
        total = a * b + total if pairs else fma(a, b, total)
    return total


def groups(x):
    return padded(x.astype(f32), GROUP).reshape(len(x), -1, GROUP)


def inverse(scale, top=1):
    return np.divide(f32(top), scale, out=np.zeros_like(scale), where=abs(scale) > 2.0**-100)


def quantize(weights, format):
    """Return levels and bfloat16 scales. Of nine refitted trial scales, the one with least error wins."""
    half, w = 128 if format == "int8" else 8, np.moveaxis(groups(weights), -1, 0).copy()

    def levels(scale):
        return np.clip(np.rint(w * inverse(scale)), -half, half - 1)

    def dot(a, b):
        total = f32(0)
        for k in range(GROUP):
            total = fma(a[k], b[k], total)
        return total

    peak = np.take_along_axis(w, abs(w).argmax(0, keepdims=True), 0)
    best, least = f32(0), np.inf
    for trial in range(-4, 5):
        q = levels(peak / -f32(half + (trial / 2 - 1.5 if half > 8 else trial / 4)))
        scale = rounded(dot(q, w) / np.maximum((q * q).sum(0), 1), "bfloat16")
        miss = fma(levels(scale), -scale, w)
        error = dot(miss, miss)
        best, least = np.where(error < least, scale, best), np.minimum(error, least)
    return np.moveaxis(levels(best), 0, -1), best[..., None]


def quantize_fp8(weights):
    """Return the weights that the codes stand for. Each row has a scale."""
    scales = abs(weights).max(-1, keepdims=True) / f32(448)
    return float8(weights / scales) * scales


def quantize_nf4(weights, table):
    """Return each weight's code and scale. Each 64 inputs of a row share one."""
    groups = padded(weights, 64).reshape(len(weights), -1, 64)
    scales = abs(groups).max(-1, keepdims=True)
    codes = np.searchsorted((table[:-1] + table[1:]) / 2, groups * inverse(scales))
    return (x.reshape(len(weights), -1)[:, : weights.shape[1]] for x in (codes, scales.repeat(64, -1)))


def table_chain(x, codes, scales, table, dtype):
    """In 16 bits the levels are rounded to int8, by the multiplier that moves them least."""
    if dtype == "float32":
        return chain(x, table[codes] * scales, dtype)
    steps = min(range(96, 128), key=lambda n: abs(np.rint(np.float64(table) * n) / n - table).max())
    levels = np.rint(table * f32(steps))[codes]
    return integer_chain(x, groups(levels), groups(scales * (1 / f32(steps)))[..., :1])


def integer_chain(x, levels, scales):
    """Both are [output, group, input in the group]. The levels are already less their zero points."""
    x = groups(x)
    size = np.maximum(abs(x).max(-1), abs(x[..., ::2] + x[..., 1::2]).max(-1))[..., None]
    inputs, input_scales = np.rint(x * inverse(size, 127)), size * (f32(1) / f32(127))
    total = f32(0)
    for g in range(x.shape[1]):
        exact = inputs[:, g].astype(int) @ levels[:, g].astype(int).T
        total = fma(exact.astype(f32), input_scales[:, g] * scales[:, g].T, total)
    return total


def hadamard_groups(x):
    """Yield each long group after its Walsh-Hadamard transform, and the size of that transform."""
    x = padded(x.astype(f32), GROUP)
    for first in range(0, x.shape[1], LONG_GROUP):
        group = x[:, first : first + LONG_GROUP]
        size = GROUP if group.shape[1] == 3 * GROUP else group.shape[1]
        for distance in 2 ** np.arange(size.bit_length() - 1):
            low, high = np.split(group.reshape(len(x), -1, 2 * distance), 2, axis=-1)
            group = np.dstack([low + high, low - high]).reshape(len(x), -1)
        yield group, size


def hadamard_chain(x, weights):
    def sum_fours(values):
        """Add inputs i, i + 1, i + 16 and i + 17 of each 32."""
        halves = values.reshape(len(values), -1, 2, GROUP // 2).sum(2)
        return (halves[..., ::2] + halves[..., 1::2]).reshape(len(values), -1)

    total = f32(0)
    for (inputs, size), (rows, _) in zip(hadamard_groups(x), hadamard_groups(weights), strict=True):
        bound = (sum_fours(abs(inputs)) + abs(sum_fours(inputs))).max(-1, keepdims=True)
        peaks = abs(rows).max(-1, keepdims=True)
        exact = (
            np.rint(inputs * inverse(bound, 252)).astype(int)
            @ np.rint(rows * inverse(peaks, 127)).astype(int).T
        )
        total = fma(exact.astype(f32), bound * (f32(1) / f32(252)) * (peaks / f32(127 * size)).T, total)
    return total


def rms_norm(x, weight, epsilon):
    return x * (1 / np.sqrt(row_sum(x, x) / f32(x.shape[-1]) + f32(epsilon))) * weight.astype(f32)


def inverse_sigmoid(x):
    return 1 + exp(np.minimum(-x, f32(60)))


def silu(x):
    return x / inverse_sigmoid(x)


def gelu(x):
    slope = np.sqrt(8 / np.pi)
    return x / inverse_sigmoid(x * fma(x * x, f32(0.044715 * slope), f32(slope)))


def gelu_erf(x):
    t, series = 1 / fma(abs(x), f32(0.2316418883), f32(1)), f32(0.5307027145)
    for term in (-0.7265760135, 0.7107068705, -0.142248368, 0.127414796):
        series = fma(series, t, f32(term))
    tail = series * t * exp(x * x * f32(-0.5))
    return x * np.where(x < 0, tail, 1 - tail)


def tanh(x):
    e = exp(-2 * abs(x))
    return np.where(x < 0, -1, 1).astype(f32) * ((1 - e) / (1 + e))


def softplus(x):
    e, series = exp(-abs(x)), f32(0)
    t = e / (2 + e)
    for n in range(15, 0, -2):
        series = fma(series, t * t, f32(2) / f32(n))
    return fma(series, t, np.maximum(x, 0))


ACTIVATIONS = {
    "none": lambda x: x,
    "silu": silu,
    "gelu": gelu,
    "gelu_erf": gelu_erf,
    "quick_gelu": lambda x: x / inverse_sigmoid(x * f32(1.702)),
    "clamped_silu": lambda x: ACTIVATIONS["quick_gelu"](np.minimum(x, 7)),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "sigmoid": lambda x: 1 / inverse_sigmoid(x),
    "tanh": tanh,
}


def gated(activation, gate, x):
    return ACTIVATIONS[activation](gate) * (np.clip(x, -7, 7) + 1 if activation == "clamped_silu" else x)


def convolve(x, taps, bias):
    """x is [position, channel], and `taps` is [channel, tap] with the oldest first."""
    earlier, total = np.pad(x, ((taps.shape[1] - 1, 0), (0, 0))), np.zeros_like(x)
    for tap in range(taps.shape[1]):
        total = fma(taps[:, tap], earlier[tap : tap + len(x)], total)
    return total if bias is None else total + bias


def scan(queries, keys, values, decays, gains, delta):
    """Each argument is [position, head, dimension]. Without `delta` the rule is Mamba2's, less its skip."""

    def recall(vectors):
        total = f32(0)
        for i in range(vectors.shape[1]):
            total = fma(state[:, i], vectors[:, i, None], total)
        return total

    state, results = np.zeros((*keys.shape[1:], values.shape[2]), f32), []
    for query, key, value, decay, gain in zip(queries, keys, values, decays, gains, strict=True):
        update = (fma(-decay, recall(key), value) if delta else value) * gain
        state = fma(key[..., None], update[:, None], state * decay[..., None])
        results.append(recall(query))
    return np.stack(results)


def cos_sin(angle):
    angle = np.float64(angle)
    r = angle - np.rint(angle * (1 / (2 * np.pi))) * (2 * np.pi)
    c = s = 1.0
    for n in range(24, 0, -2):
        c, s = 1 - c * (r * r) * (1 / (n * (n - 1))), 1 - s * (r * r) * (1 / (n * (n + 1)))
    return c.astype(f32), (s * r).astype(f32)


def rotate(x, frequencies, amplitude=1, interleaved=False):
    """x is [position, head, dimension]."""
    cos, sin = cos_sin(np.arange(len(x), dtype=f32)[:, None, None] * frequencies)
    cos, sin = cos * f32(amplitude), sin * f32(amplitude)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else np.split(x, 2, axis=-1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def merge(a, b):
    """Each side is (maximum, sum, values). A maximum of minus infinity marks an empty stripe."""
    top = np.maximum(a[0], b[0])
    with np.errstate(invalid="ignore"):
        left, right = exp(np.nan_to_num(a[0] - top)), exp(np.nan_to_num(b[0] - top))
    both = [fma(b[i], right, a[i] * left) for i in (1, 2)]
    return top, *(np.where(b[0] == -np.inf, a[i], both[i - 1]) for i in (1, 2))


def attend(queries, keys, values, dtype, scale, window=0, cache_scales=(1, 1), sinks=None, mask=None):
    """Attend with one KV head. The queries are [position, head, dimension]."""
    key_scale, value_scale = f32(cache_scales if dtype == "fp8" else (1, 1))
    if dtype == "fp8":
        keys, values, dtype = float8(keys / key_scale), float8(values / value_scale), "float32"
    positions = np.arange(len(keys))
    scores = chain(queries, keys, dtype) * (f32(scale) * key_scale)
    if mask is not None:
        scores = np.where(mask[:, None], scores, f32(-1e30))
    values, stripes, window = rounded(values, dtype), [], window or len(keys)
    for stripe in range(STRIPES):
        own = positions[positions // PAGE % STRIPES == stripe]
        seen = (own <= positions[:, None, None]) & (own > positions[:, None, None] - window)
        top = np.where(seen, scores[..., own], -np.inf).max(-1, keepdims=True, initial=-np.inf)
        weights = np.where(seen, exp(np.minimum(scores[..., own] - top, 0)), f32(0))
        mixed = np.zeros((*queries.shape[:2], values.shape[-1]), f32)
        for i, position in enumerate(own):
            rows = slice(position, position + window)
            mixed[rows] = fma(weights[rows, :, i, None], values[position], mixed[rows])
        stripes.append((top, row_sum(weights, 1), mixed))
    for half in (4, 2, 1):
        stripes = [merge(stripes[i], stripes[i + half]) for i in range(half)]
    top, total, mixed = stripes[0]
    if sinks is not None:
        both = np.maximum(top, sinks[:, None])
        total, value_scale = (
            fma(total, exp(top - both), exp(sinks[:, None] - both)),
            value_scale * exp(top - both),
        )
    return mixed / total * value_scale


def best(values, count):
    """Return the indices of each row's largest values, in rising order. Ties go to the lowest."""
    return np.sort(np.argsort(-values, kind="stable")[:, :count])


def route(logits, top, *, sigmoid, bias, groups, top_groups, normalize, scale):
    """Return each row's experts in rising order, and their weights."""
    if sigmoid:
        scores = 1 / inverse_sigmoid(logits)
    else:
        scores = exp(logits - logits.max(-1, keepdims=True))
        scores = scores / row_sum(scores, 1)
    grouped = (scores if bias is None else scores + bias).reshape(len(scores), groups, -1)
    ranks = np.sort(grouped)[..., -1 if bias is None else -2 :].sum(-1)
    kept = (best(ranks, top_groups)[..., None] == np.arange(groups)).any(1)
    experts = best(np.where(kept[..., None], grouped, -np.inf).reshape(scores.shape), top)
    weights = np.take_along_axis(scores, experts, -1)
    if normalize:
        weights = weights / (np.cumsum(weights, -1)[:, -1:] + f32(1e-20))
    return experts, weights * f32(scale)
