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

// The states are [batch][heads][value width][key width]; the rest are by token, as ever.
struct delta_rule {
    struct tensor queries, keys, values, decays, betas, before, after, out;
};

void run_norm(struct norm norm);
void run_activate(struct activate activate);
void run_rope(struct rope rope);
void run_delta_rule(struct delta_rule rule);
void run_plain_rounding(struct plain_rounding rounding);
bool run_weight_losses(struct weights weights, double *squares);  // false if memory ran out
bool run_attention(struct attention attention);  // false if memory ran out
