// Attention of a few queries over one head's keys and values.

// Turns scores[first..end) into unscaled weights, 0 where the query cannot see; returns their sum.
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

static void attend(const struct head_tiles *head, const struct query *queries, int count,
                   float scale, float *scratch) {
    const long width = head->key_width, row_bytes = TILE * float_bytes(head->type);
    long first = queries[0].first, end = 0;
    for (int q = 0; q < count; q++) {
        first = smaller(first, queries[q].first);
        end = larger(end, queries[q].end);
        for (long i = 0; i < width; i++) scratch[q * width + i] = queries[q].vector[i] * scale;
    }
    const long first_tile = first / TILE, end_tile = pieces(end, TILE), stride = end_tile * TILE;
    float *scores = scratch + count * width, products[FLOAT_PANEL * TILE], factors[FLOAT_PANEL];

    for (long tile = first_tile; tile < end_tile; tile++) {
        const char *keys = head->keys + tile * width * row_bytes;
        float_tile(keys, head->type, width, scratch, width, count, products);
        for (int q = 0; q < count; q++)
            memcpy(scores + q * stride + tile * TILE, products + q * TILE, TILE * sizeof(float));
    }
    for (int q = 0; q < count; q++)
        factors[q] = 1 / softmax(scores + q * stride, first_tile * TILE, stride, queries + q);
    for (long column = 0; column < head->value_width; column += TILE) {
        const char *values = head->values + (column / TILE * head->capacity + first) * row_bytes;
        float_tile(values, head->type, end - first, scores + first, stride, count, products);
        for (int q = 0; q < count; q++)
            for (long i = 0; i < smaller(TILE, head->value_width - column); i++)
                queries[q].out[column + i] = products[q * TILE + i] * factors[q];
    }
}
