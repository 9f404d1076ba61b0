// A Llama block, from the residual stream back to it.
#pragma once

#include "isa.h"

struct block {
    struct matrix query, key, value, output, gate, up, down;
    const float *attention_norm, *mlp_norm;  // [width]
    const float *query_norm, *key_norm;  // [head_width], or NULL
    long head_width;
    long window;  // positions that a query sees, or 0 for all
    float eps, scale;
    bool traditional;
};

// One block's float16 keys and values, with each head as in `struct head_tiles`.
struct cache {
    uint16_t *keys, *values;
    long capacity;  // a multiple of TILE
};

struct step {
    float *x;  // [tokens][width], updated in place
    const float *turns;  // [tokens][cos, sin][head_width / 2]
    long tokens, offset;
};

// With `cache_only`, stops once the keys and values are stored. False means that memory ran out.
bool run_block(const struct block *block, struct cache cache, struct step step, bool cache_only);
