// Attention of a few queries over one head's keys and values.
#pragma once

#include "isa.h"

struct head_tiles {
    char *keys;  // [capacity / TILE][key_width][TILE]
    char *values;  // [value_width / TILE, rounded up][capacity][TILE]
    long capacity, key_width, value_width;
    enum float_type type;
};

struct query_panel {
    struct head_tiles head;
    struct query queries[FLOAT_PANEL];
    int count;
    float scale;
    // Set by the functions below.
    long first, end, stride;  // the positions that any query sees, and the floats between rows
    float *vectors, *scores, factors[FLOAT_PANEL];
};

size_t attend_scratch_bytes(long key_width, long positions);

// On the calling thread.
void attend(struct query_panel *panel, float *scratch);

// The same results, with each panel's work spread over the threads: for when there are too few
// panels to go round. All see the first `positions` at most. False means that memory ran out.
bool attend_in_pieces(struct query_panel *panels, long count, long positions);
