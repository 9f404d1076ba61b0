// Moves weights between MLX's layout and the kernels' tiles.
#pragma once

#include "isa.h"

// Rows as MLX stores them. A float matrix has only `weight`, and only an affine one `biases`.
struct stored {
    char *weight, *scales, *biases;
};

long tile_bytes(const struct matrix *matrix);
long expert_bytes(const struct matrix *matrix);

// These two count the rows through all the experts.
void tile_matrix(const struct matrix *matrix, struct stored from);
void untile_rows(const struct matrix *matrix, const int64_t *rows, long count, struct stored to);

// Groups as MLX stores them, to out[groups][group].
void dequantize(const uint8_t *codes, const float *scales, const float *biases, int bits, int group,
                long groups, float *out);
