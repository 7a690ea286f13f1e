"""The arithmetic `cpu-1`, short and slow. The kernels must equal it bit for bit."""

import ml_dtypes  # noqa: F401
import numpy as np

f32 = np.float32
GROUP, PAGE, STRIPES = 32, 16, 8


def fma(a, b, c):
    """Rounds once: the float64 sum is first rounded to odd, which a second rounding can't spoil."""
    product, c = np.float64(a) * np.float64(b), np.float64(c)
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    nudge = (error != 0) & (np.asarray(total).view(np.int64) % 2 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total).astype(f32)


def rounded(x, dtype):
    return x.astype(dtype).astype(f32)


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
    """Of products: 16 chains, then a tree that adds the far halves first."""
    a, b = padded(a, 16), padded(np.broadcast_to(f32(b), a.shape), 16)
    lanes = np.zeros((*a.shape[:-1], 16), f32)
    for i in range(0, a.shape[-1], 16):
        lanes = fma(a[..., i : i + 16], b[..., i : i + 16], lanes)
    for half in (8, 4, 2, 1):
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes


def chain(x, weights, dtype):
    """x @ weights.T. In bfloat16 the input is rounded too, and each pair is taken odd element first."""
    pairs = dtype == "bfloat16"
    x, weights = padded(rounded(x, dtype) if pairs else x, 2), padded(rounded(weights, dtype), 2)
    total = np.zeros((*x.shape[:-1], len(weights)), f32)
    for k in range(x.shape[-1]):
        total = fma(x[..., k ^ pairs, None], weights[:, k ^ pairs], total)
    return total


def groups(x):
    return padded(x.astype(f32), GROUP).reshape(len(x), -1, GROUP)


def inverse(scale, top=1):
    return np.divide(f32(top), scale, out=np.zeros_like(scale), where=abs(scale) > 2.0**-100)


def quantize(weights, format):
    """Levels and bfloat16 scales: of nine trial scales, each refitted, the one with the least error."""
    half, w = 128 if format == "int8" else 8, groups(weights)

    def levels(scale):
        return np.clip(np.rint(w * inverse(scale)), -half, half - 1)

    def dot(a, b):
        total = f32(0)
        for k in range(GROUP):
            total = fma(a[..., k : k + 1], b[..., k : k + 1], total)
        return total

    peak = np.take_along_axis(w, abs(w).argmax(-1, keepdims=True), -1)
    best, least = f32(0), np.inf
    for trial in range(-4, 5):
        q = levels(peak / -f32(half + (trial / 2 - 1.5 if half > 8 else trial / 4)))
        scale = rounded(dot(q, w) / np.maximum(dot(q, q), 1), "bfloat16")
        miss = fma(levels(scale), -scale, w)
        error = dot(miss, miss)
        best, least = np.where(error < least, scale, best), np.minimum(error, least)
    return levels(best), best


def quantized_chain(x, weights, format):
    levels, scales = quantize(weights, format)
    x = groups(x)
    size = np.maximum(abs(x).max(-1), abs(x[..., ::2] + x[..., 1::2]).max(-1))[..., None]
    inputs, input_scales = np.rint(x * inverse(size, 127)), size * (f32(1) / f32(127))
    total = f32(0)
    for g in range(x.shape[1]):
        exact = inputs[:, g].astype(int) @ levels[:, g].astype(int).T
        total = fma(exact.astype(f32), input_scales[:, g] * scales[:, g].T, total)
    return total


def rms_norm(x, weight, epsilon):
    return x * (1 / np.sqrt(row_sum(x, x) / f32(x.shape[-1]) + f32(epsilon))) * weight.astype(f32)


def silu(x):
    return x / (1 + exp(np.minimum(-x, f32(60))))


def cos_sin(angle):
    angle = np.float64(angle)
    r = angle - np.rint(angle * (1 / (2 * np.pi))) * (2 * np.pi)
    c = s = 1.0
    for n in range(24, 0, -2):
        c, s = 1 - c * (r * r) * (1 / (n * (n - 1))), 1 - s * (r * r) * (1 / (n * (n + 1)))
    return c.astype(f32), (s * r).astype(f32)


def rotate(x, frequencies):
    """x is [position, head, dimension]."""
    cos, sin = cos_sin(np.arange(len(x), dtype=f32)[:, None, None] * frequencies)
    a, b = np.split(x, 2, axis=-1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def merge(a, b):
    """Each side is (maximum, sum, values). A maximum of minus infinity marks an empty stripe."""
    top = np.maximum(a[0], b[0])
    with np.errstate(invalid="ignore"):
        left, right = exp(np.nan_to_num(a[0] - top)), exp(np.nan_to_num(b[0] - top))
    both = [fma(b[i], right, a[i] * left) for i in (1, 2)]
    return top, *(np.where(b[0] == -np.inf, a[i], both[i - 1]) for i in (1, 2))


def attend(queries, keys, values, dtype):
    """One KV head. The queries are [position, head, dimension]."""
    positions = np.arange(len(keys))
    scores = chain(queries, keys, dtype) * f32(1 / np.sqrt(keys.shape[-1]))
    values, stripes = rounded(values, dtype), []
    for stripe in range(STRIPES):
        own = positions[positions // PAGE % STRIPES == stripe]
        seen = own <= positions[:, None, None]
        top = np.where(seen, scores[..., own], -np.inf).max(-1, keepdims=True, initial=-np.inf)
        weights = np.where(seen, exp(np.minimum(scores[..., own] - top, 0)), f32(0))
        mixed = np.zeros_like(queries)
        for i, position in enumerate(own):
            mixed[position:] = fma(weights[position:, :, i, None], values[position], mixed[position:])
        stripes.append((top, row_sum(weights, 1), mixed))
    for half in (4, 2, 1):
        stripes = [merge(stripes[i], stripes[i + half]) for i in range(half)]
    return stripes[0][2] / stripes[0][1]


def llama_logits(config, weights, frequencies, tokens, format):
    quantized = format in ("int8", "int4")
    dtype, table_format = ("bfloat16", "int8") if quantized else (format, format)

    def linear(x, name, format=format):
        y = (quantized_chain if quantized else chain)(x, weights[f"{name}.weight"], format)
        return y + weights[f"{name}.bias"].astype(f32) if f"{name}.bias" in weights else y

    def norm(x, name):
        return rms_norm(x, weights[f"{name}.weight"], config["rms_norm_eps"])

    x = weights["model.embed_tokens.weight"][tokens]
    x = (
        np.multiply(*quantize(x, "int8")).reshape(len(x), -1)[:, : x.shape[1]]
        if quantized
        else rounded(x, dtype)
    )
    for layer in range(config["num_hidden_layers"]):
        name = f"model.layers.{layer}"
        normed = norm(x, f"{name}.input_layernorm")
        q, k, v = (
            linear(normed, f"{name}.self_attn.{p}_proj").reshape(len(x), -1, config["head_dim"])
            for p in "qkv"
        )
        q, k = np.split(rotate(q, frequencies), k.shape[1], axis=1), rotate(k, frequencies)
        mixed = np.concatenate([attend(q[h], k[:, h], v[:, h], dtype) for h in range(len(q))], axis=1)
        x = x + linear(mixed.reshape(len(x), -1), f"{name}.self_attn.o_proj")
        normed = norm(x, f"{name}.post_attention_layernorm")
        inner = silu(linear(normed, f"{name}.mlp.gate_proj")) * linear(normed, f"{name}.mlp.up_proj")
        x = x + linear(inner, f"{name}.mlp.down_proj")
    head = "lm_head" if "lm_head.weight" in weights else "model.embed_tokens"
    return linear(norm(x, "model.norm"), head, table_format)
