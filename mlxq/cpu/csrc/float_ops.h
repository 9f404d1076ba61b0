// Threaded stand-ins for MLX's float ops.
#pragma once

#include "isa.h"

// [batch][heads][tokens][width], whose rows are contiguous. Strides count floats.
struct tensor {
    float *data;
    long batch, heads, tokens, width;
    long batch_stride, head_stride, token_stride;
};

INLINE float *row_of(const struct tensor *tensor, long batch, long head, long token) {
    return tensor->data + batch * tensor->batch_stride + head * tensor->head_stride +
           token * tensor->token_stride;
}

struct norm {
    const float *x, *weight, *bias;  // the last two may be NULL
    float eps;
    bool center;
    long rows, width;
    float *out;
};

struct activate {
    enum activation kind;
    const float *x, *times;  // `times` may be NULL
    long count;
    float *out;
};

struct rope {
    struct tensor x, turns, out;  // turns is [batch][1][tokens][2 * pairs]
    bool traditional;
};

struct attention {
    struct tensor queries, keys, values, mask, out;  // mask.data may be NULL
    const float *sinks;  // [heads], or NULL
    float scale;
    bool causal;
};

void run_norm(struct norm norm);
void run_activate(struct activate activate);
void run_rope(struct rope rope);
bool run_attention(struct attention attention);  // false if memory ran out
