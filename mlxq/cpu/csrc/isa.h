// The inner loops, which are compiled once for each instruction set, and the types they share.
//
// Every result for a token is computed in the same order however many tokens are in the call and
// however many threads run it, so speculation cannot change the text.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum {
    TILE = 16,  // rows of a matrix, or positions of a cache, that are interleaved in memory
    BLOCK = 32,  // columns that fill a whole number of words at any bit width
    LARGEST_GROUP = 128,
    PANEL = 8,  // tokens that go through packed weights together
    FLOAT_PANEL = 6,  // and through float ones
};

// The last two are the scales of mxfp4 and nvfp4, whose codes are floats too and have no biases.
enum float_type { FLOAT32, FLOAT16, BFLOAT16, E8M0, E4M3 };
enum activation { SILU, GELU, GELU_TANH, SIGMOID, TANH, EXP, SOFTPLUS, SQRT, ACTIVATIONS };
enum combination { ADD, SUBTRACT, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, COMBINATIONS };

// Every processor has vectors of this size.
typedef float quad __attribute__((vector_size(16)));
typedef int32_t quad_ints __attribute__((vector_size(16)));

INLINE long smaller(long a, long b) { return a < b ? a : b; }
INLINE long larger(long a, long b) { return a > b ? a : b; }
INLINE long pieces(long count, long size) { return (count + size - 1) / size; }
INLINE bool is_fp4(enum float_type type) { return type >= E8M0; }
INLINE long float_bytes(enum float_type type) { return type == FLOAT32 ? 4 : is_fp4(type) ? 1 : 2; }

// A weight matrix in tiles of TILE rows; tiling.c describes the layout.
struct matrix {
    char *data;
    long rows, columns;
    int bits, group;  // both 0 for floats
    enum float_type type;  // of the scales and biases, or of the floats
    const float *bias;  // [experts][rows], or NULL
    const float *factors;  // [experts], by which all of one's weights are multiplied, or NULL
    long experts;  // matrices that follow one another in `data`; 1 for a plain layer
};

// Of one group of a packed tile.
INLINE long group_bytes(const struct matrix *matrix) {
    const long grid = is_fp4(matrix->type) ? 1 : 2 * float_bytes(matrix->type);
    return TILE * (matrix->group * matrix->bits / 8 + grid);
}

// Up to PANEL tokens, rounded to 16 bits with a scale for each group of columns.
struct panel {
    int tokens;
    int16_t *values;  // [blocks][tokens][BLOCK]; the order in a block is the instruction set's
    struct rounding {
        float scale, sum;
    } *groups;  // [groups][tokens]
};

struct query {
    const float *vector;  // [key_width]
    long first, end;  // the positions that it sees
    const float *mask;  // [end], added to the scores, or NULL
    float sink;  // one more score, with no value; -INFINITY for none
    float *out;  // [value_width]
};

struct delta_token {
    const float *query, *key, *decay;  // [key_width]
    const float *value;  // [value_width]
    float beta;
    long key_width, value_width;  // the state is [value_width][key_width]
    float *out;  // [value_width]
};

// Groups of weights, and where their affine form goes, as MLX stores it.
struct plain_rounding {
    const char *values;
    enum float_type type;
    long groups;
    int bits, group;
    uint8_t *codes;
    float *scales, *biases;
};

// Some weights, what they became, and the figures of their layer. See `weight_losses` in Python.
struct weights {
    const char *values;
    enum float_type type;
    const float *stored;  // or NULL
    long count;
    float unit, least, step, low, high;
    float *squares;  // [3]
    bool *outside;  // [count], all false to begin with
};

struct isa {
    const char *name;
    bool (*supported)(void);
    int stream_bytes;  // see tiling.c

    void (*norm)(const float *x, const float *weight, const float *bias, float eps, bool center,
                 long width, float *out);
    // `turns` is [cos, sin][pairs]. `out` may be `x`.
    void (*rope)(const float *x, const float *turns, long pairs, bool traditional, float *out);
    void (*activate)(enum activation kind, const float *x, const float *times, long width,
                     float *out);
    // An input that does not vary is one float. `out` may be either input.
    void (*combine)(enum combination kind, const float *a, bool a_varies, const float *b,
                    bool b_varies, long width, float *out);
    // Turns scores[first..end), whole tiles, into weights that are 0 where the query cannot see.
    // Returns what to divide them by.
    float (*softmax)(float *scores, long first, long end, const struct query *query);
    // One token of the gated delta rule, for one head. `after` may be `before`.
    void (*delta_step)(const struct delta_token *token, const float *before, float *after);
    void (*round_group)(const struct plain_rounding *all, long index);
    void (*weight_losses)(const struct weights *weights);

    void (*round_panel)(const float *const *rows, long columns, int group,
                        const struct panel *panel);
    // Both write TILE floats for each token.
    void (*packed_tile)(const struct matrix *matrix, const char *tile, const struct panel *panel,
                        float *out);
    void (*float_tile)(const char *tile, enum float_type type, long depth, const float *x,
                       long x_stride, int tokens, float *out, long out_stride);
};

#if defined(__x86_64__)
#define HAVE_X86
#elif defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || !defined(__clang__))
#define HAVE_NEON
#endif

extern const struct isa isa_avx512, isa_avx2, isa_neon, isa_portable;

// The one in use. Matrices must be tiled again after it changes.
extern const struct isa *isa;

// The instruction sets that this machine runs, best first, and then NULL.
const struct isa *supported_isa(int rank);
