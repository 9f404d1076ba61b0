// A model's whole step as a list of instructions. mlxq/cpu/program.py makes the list.
//
// Each token has a frame of floats, which holds all that the instructions pass to one another.
// Indices are floats too.
#pragma once

#include "isa.h"

// In the order of `Op` in Python, which gives each one's inputs and sizes.
enum op {
    // These work on one token's frame.
    NORM, ACTIVATE, COMBINE, SUM, SOFTMAX, PARTITION, TAKE, JOIN, ROPE, STORE,
    // These take all the tokens at once.
    PRODUCT, ATTEND, CONVOLVE, DELTA_RULE,
};

enum { MOST_INPUTS = 5, MOST_SIZES = 4, IN_RESULT = -1 };

// An input of COMBINE has a value for each row, for each column, for both or for neither.
enum { BY_ROW = 1, BY_COLUMN = 2 };

struct operand {
    float *constant;  // the same for every token, or NULL
    long offset;  // in the frame, or IN_RESULT
    long width;  // 0 where an operand is left out
};

struct instruction {
    enum op op;
    struct operand out, in[MOST_INPUTS];
    long sizes[MOST_SIZES];
    float number;
    struct matrix matrix;
};

struct head_shape {
    long heads, key_width, value_width;
};

// One layer's keys and values, with each head as in `struct head_tiles`.
struct kv_cache {
    char *keys, *values;
    enum float_type type;  // FLOAT16 or FLOAT32
    long capacity, start;  // multiples of TILE: the positions that fit, and the first one held
};

struct sequence {
    long first, count;  // its tokens among the batch's
    long offset;  // the position of the first
    struct kv_cache *caches;  // one for each head shape
    float *state;  // of convolutions and the delta rule
};

struct batch {
    const struct head_shape *shapes;
    const struct sequence *sequences;
    long sequence_count, tokens;
    float *frames, *result;  // [tokens][frame_width] and [tokens][result_width]
    long frame_width, result_width;
};

INLINE long stride_of(const struct batch *batch, struct operand operand) {
    return operand.offset == IN_RESULT ? batch->result_width : batch->frame_width;
}

// One token's floats, or NULL for an operand that is left out.
INLINE float *floats_of(const struct batch *batch, struct operand operand, long token) {
    if (operand.constant || !operand.width) return operand.constant;
    float *first = operand.offset == IN_RESULT ? batch->result : batch->frames + operand.offset;
    return first + token * stride_of(batch, operand);
}

// An index from the frame, of which NaN or a faulty program could make anything.
INLINE long index_within(float index, long count) {
    return index >= 0 && index < (float)count ? smaller((long)index, count - 1) : 0;
}

// False means that memory ran out, here and below.
bool run_program(const struct instruction *instructions, long count, const struct batch *batch);

// token_ops.c
void run_on_token(const struct instruction *instruction, const struct batch *batch, long token);

// sequence_ops.c
void store_token(const struct instruction *instruction, const struct batch *batch, long token);
bool attend_batch(const struct instruction *instruction, const struct batch *batch);
bool convolve_batch(const struct instruction *instruction, const struct batch *batch);
bool delta_rule_batch(const struct instruction *instruction, const struct batch *batch);
