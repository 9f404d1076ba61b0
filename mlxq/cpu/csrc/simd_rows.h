// Norms, rope, activations, arithmetic, softmax and the delta rule on one row.

static void norm(const float *x, const float *weight, const float *bias, float eps, bool center,
                 long width, float *out) {
    floats sum = {0}, squares = {0};
    if (center) {
        for (long i = 0; i < width; i += LANES) sum += load_some(x + i, width - i);
        float mean = total(sum) / width;
        for (long i = 0; i < width; i += LANES)
            store_some(out + i, width - i, load_some(x + i, width - i) - mean);
        x = out;
    }
    for (long i = 0; i < width; i += LANES) {
        floats value = load_some(x + i, width - i);
        squares = multiply_add(value, value, squares);
    }
    float factor = 1 / sqrtf(total(squares) / width + eps);
    for (long i = 0; i < width; i += LANES) {
        floats value = load_some(x + i, width - i) * factor;
        if (weight) value *= load_some(weight + i, width - i);
        if (bias) value += load_some(bias + i, width - i);
        store_some(out + i, width - i, value);
    }
}

static void rope(const float *x, const float *turns, long pairs, bool traditional, float *out) {
    const float *cosines = turns, *sines = turns + pairs;
    if (traditional) {
        for (long i = 0; i < pairs; i++) {
            float first = x[2 * i], second = x[2 * i + 1];
            out[2 * i] = first * cosines[i] - second * sines[i];
            out[2 * i + 1] = first * sines[i] + second * cosines[i];
        }
        return;
    }
    for (long i = 0, left = pairs; left > 0; i += LANES, left -= LANES) {
        floats first = load_some(x + i, left), second = load_some(x + pairs + i, left);
        floats cosine = load_some(cosines + i, left), sine = load_some(sines + i, left);
        store_some(out + i, left, first * cosine - second * sine);
        store_some(out + pairs + i, left, first * sine + second * cosine);
    }
}

// The normal distribution function, by formula 7.1.26 of Abramowitz and Stegun.
INLINE floats normal_cdf(floats x) {
    floats t = 1 / (1 + 0.3275911f * 0.70710678f * magnitude(x));
    floats series = t * (0.254829592f +
                         t * (-0.284496736f + t * (1.421413741f +
                                                   t * (-1.453152027f + t * 1.061405429f))));
    floats tail = 0.5f * series * exponential(-0.5f * x * x);
    return choose(x < 0.f, tail, 1 - tail);
}

INLINE floats activated(enum activation kind, floats x) {
    switch (kind) {
    case SILU: return x / (1 + exponential(-x));
    case GELU: return x * normal_cdf(x);
    case GELU_TANH: return x / (1 + exponential(-x * (1.59576912f * (1 + 0.044715f * x * x))));
    case SIGMOID: return 1 / (1 + exponential(-x));
    case TANH: return 1 - 2 / (1 + exponential(2 * x));
    case EXP: return exponential(x);
    default:  // models take these of a few values only
        for (int i = 0; i < LANES; i++)
            x[i] = kind == SQRT ? sqrtf(x[i]) : x[i] > 20 ? x[i] : log1pf(expf(x[i]));
        return x;
    }
}

static void activate(enum activation kind, const float *x, const float *times, long width,
                     float *out) {
    for (long i = 0; i < width; i += LANES) {
        floats value = activated(kind, load_some(x + i, width - i));
        if (times) value *= load_some(times + i, width - i);
        store_some(out + i, width - i, value);
    }
}

INLINE floats combined(enum combination kind, floats a, floats b) {
    switch (kind) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    default: return choose((kind == MINIMUM ? a < b : a > b) | (a != a), a, b);  // NaN goes on
    }
}

INLINE void combine_by(enum combination kind, const float *a, bool a_varies, const float *b,
                       bool b_varies, long width, float *out) {
    const floats one_a = splat(*a), one_b = splat(*b);
    long i = 0;
    for (; i + LANES <= width; i += LANES)
        store(out + i,
              combined(kind, a_varies ? load(a + i) : one_a, b_varies ? load(b + i) : one_b));
    if (i < width)
        store_some(out + i, width - i,
                   combined(kind, a_varies ? load_some(a + i, width - i) : one_a,
                            b_varies ? load_some(b + i, width - i) : one_b));
}

static void combine(enum combination kind, const float *a, bool a_varies, const float *b,
                    bool b_varies, long width, float *out) {
#define CASE(kind) case kind: combine_by(kind, a, a_varies, b, b_varies, width, out); break;
    switch (kind) {
        CASE(ADD) CASE(SUBTRACT) CASE(MULTIPLY) CASE(DIVIDE) CASE(MINIMUM) default: CASE(MAXIMUM)
    }
#undef CASE
}

static float softmax(float *scores, long first, long end, const struct query *query) {
    if (query->mask)
        for (long i = query->first; i < query->end; i++) scores[i] += query->mask[i];
    for (long i = first; i < query->first; i++) scores[i] = -INFINITY;
    for (long i = query->end; i < end; i++) scores[i] = -INFINITY;

    floats peaks = splat(query->sink), sums = {0};
    for (long i = first; i < end; i += LANES)
        peaks = choose(load(scores + i) > peaks, load(scores + i), peaks);
    float peak = peaks[0];
    UNROLL for (int lane = 1; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    for (long i = first; i < end; i += LANES) {
        floats weights = exponential(load(scores + i) - peak);
        store(scores + i, weights);
        sums += weights;
    }
    return total(sums) + exponential(splat(query->sink - peak))[0];
}

enum { DELTA_ROWS = 4 };  // at once, as each row's sums would otherwise wait for one another

INLINE void delta_rows(struct delta_token t, const float *before, float *after, long first,
                       int rows) {
    floats recalled[DELTA_ROWS] = {0}, read[DELTA_ROWS] = {0}, update[DELTA_ROWS];
    const long width = t.key_width;
    before += first * width, after += first * width;
    for (long i = 0, left = width; left > 0; i += LANES, left -= LANES) {
        const floats decay = load_some(t.decay + i, left), key = load_some(t.key + i, left);
        UNROLL for (int row = 0; row < rows; row++) {
            const floats kept = load_some(before + row * width + i, left) * decay;
            recalled[row] = multiply_add(kept, key, recalled[row]);
            __builtin_prefetch(before + (row + 2 * rows) * width + i);
        }
    }
    UNROLL for (int row = 0; row < rows; row++)
        update[row] = splat((t.value[first + row] - total(recalled[row])) * t.beta);
    for (long i = 0, left = width; left > 0; i += LANES, left -= LANES) {
        const floats decay = load_some(t.decay + i, left), key = load_some(t.key + i, left);
        const floats query = load_some(t.query + i, left);
        UNROLL for (int row = 0; row < rows; row++) {
            const floats kept = load_some(before + row * width + i, left) * decay;
            const floats state = multiply_add(key, update[row], kept);
            store_some(after + row * width + i, left, state);
            read[row] = multiply_add(state, query, read[row]);
        }
    }
    UNROLL for (int row = 0; row < rows; row++) t.out[first + row] = total(read[row]);
}

static void delta_step(const struct delta_token *token, const float *before, float *after) {
    long row = 0;
    for (; row + DELTA_ROWS <= token->value_width; row += DELTA_ROWS)
        delta_rows(*token, before, after, row, DELTA_ROWS);
    for (; row < token->value_width; row++) delta_rows(*token, before, after, row, 1);
}
