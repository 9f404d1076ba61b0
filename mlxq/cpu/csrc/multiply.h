// Products of float inputs with tiled matrices.
#pragma once

#include "isa.h"

struct product {
    const struct matrix *matrix;
    float *out;  // [tokens][rows]
    bool add;  // to what `out` holds
};

// x[tokens][columns] @ matrix.T + bias, for several matrices that share the input.
// False means that memory ran out.
bool multiply(const float *x, long tokens, const struct product *products, int count);

// For each row of a result, its row of the input and its expert.
struct routes {
    const int64_t *sources, *experts;
    long count;
};

// out[i] = x[sources[i]] @ matrix[experts[i]].T + its bias. False means that memory ran out.
bool multiply_experts(const float *x, const struct matrix *matrix, struct routes routes,
                      float *out);
