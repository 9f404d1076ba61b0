// Plain rounding of weights, and what any rounding did to them.

INLINE float greatest(floats x) {
    quad quads[LANES / 4];
    memcpy(quads, &x, sizeof x);
    UNROLL for (int i = 1; i < LANES / 4; i++) {
        const quad_ints is_more = quads[i] > quads[0];
        quads[0] = (quad)((is_more & (quad_ints)quads[i]) | (~is_more & (quad_ints)quads[0]));
    }
    float most = quads[0][0];
    for (int lane = 1; lane < 4; lane++) most = quads[0][lane] > most ? quads[0][lane] : most;
    return most;
}

// The grid spans the group, starts at its end that is further from zero, and has a level at zero.
// Each step rounds as in mx.quantize, whose codes these must be.
static void round_group(const struct plain_rounding *all, long index) {
    const int bits = all->bits, group = all->group;
    const float top = (1 << bits) - 1;
    floats x[LARGEST_GROUP / LANES], lows = splat(INFINITY), highs = splat(-INFINITY);
    for (int v = 0; v < group / LANES; v++) {
        x[v] = load_typed(all->values, index * group + v * LANES, all->type);
        lows = choose(x[v] < lows, x[v], lows);
        highs = choose(x[v] > highs, x[v], highs);
    }
    const float low = -greatest(-lows), high = greatest(highs), step = (high - low) / top;
    const bool from_low = fabsf(low) > fabsf(high);
    const float edge = from_low ? low : high;
    float scale = (step < 1e-7f ? 1e-7f : step) * (from_low ? 1 : -1), bias = 0;
    const float levels_to_zero = rintf(edge / scale);
    if (levels_to_zero != 0) scale = edge / levels_to_zero, bias = edge;
    all->scales[index] = scale;
    all->biases[index] = bias;

    uint32_t codes[LARGEST_GROUP];
    for (int v = 0; v < group / LANES; v++) {
        floats level = (x[v] - bias) / scale;
        level = choose(level > 0.f, choose(level < top, level, splat(top)), splat(0));
        store((float *)codes + v * LANES, (floats)((words)(level + ROUNDER) & 0xff));
    }
    uint8_t *out = all->codes + index * (group / 8) * bits;
    for (int first = 0; first < group; first += 8, out += bits) {
        uint64_t eight = 0;
        UNROLL for (int i = 0; i < 8; i++) eight |= (uint64_t)codes[first + i] << i * bits;
        // Eight bytes at once where the group has room: the next codes overwrite the spare ones.
        if ((group - first) * bits >= 64) memcpy(out, &eight, 8);
        else
            for (int byte = 0; byte < bits; byte++) out[byte] = eight >> 8 * byte;
    }
}

INLINE floats load_some_typed(const char *p, long index, long left, enum float_type type) {
    if (left >= LANES) return load_typed(p, index, type);
    char lanes[4 * LANES] = {0};
    memcpy(lanes, p + index * float_bytes(type), left * float_bytes(type));
    return load_typed(lanes, 0, type);
}

static void weight_losses(const struct weights *weights) {
    static const float lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const struct weights w = *weights;
    floats norm = {0}, error = {0}, rounding = {0}, outliers = {0};
    for (long i = 0, left = w.count; left > 0; i += LANES, left -= LANES) {
        const floats x = load_some_typed(w.values, i, left, w.type), size = x * (1 / w.unit);
        norm = multiply_add(size, size, norm);
        if (w.stored) {
            const floats miss = (x - load_some(w.stored + i, left)) * (1 / w.unit);
            error = multiply_add(miss, miss, error);
        }
        if (w.step) {
            floats steps = (x - w.least) / w.step;
            steps -= (steps + ROUNDER) - ROUNDER;
            if (left < LANES) steps = choose(load(lane_numbers) < (float)left, steps, splat(0));
            rounding = multiply_add(steps, steps, rounding);
        }
        outliers = choose(x < w.low, splat(1), choose(x > w.high, splat(1), outliers));
    }
    memcpy(w.squares, (float[]){total(norm), total(error), total(rounding)}, 3 * sizeof(float));
    if (!total(outliers)) return;
    for (long i = 0, left = w.count; left > 0; i += LANES, left -= LANES) {
        float x[LANES];
        store(x, load_some_typed(w.values, i, left, w.type));
        for (int lane = 0; lane < smaller(LANES, left); lane++)
            w.outside[i + lane] = (x[lane] < w.low) | (x[lane] > w.high);
    }
}
