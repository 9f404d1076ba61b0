// Products of float inputs with tiled matrices.
#pragma once

#include "isa.h"

// One row of input, the expert that it goes through, and where its result goes.
struct route {
    const float *x;  // [columns]
    long expert;  // 0 for a plain layer
    long token, nth;
};

struct product {
    const struct matrix *matrix;
    float *out;  // a route's result starts at out[token * stride + nth * rows]
    long stride;
};

enum { MOST_PRODUCTS = 8 };

// x @ matrix[expert].T + its bias for every route, and for several matrices that have the same
// columns, group and number of experts. False means that memory ran out.
bool multiply(const struct route *routes, long count, const struct product *products, int matrices);
