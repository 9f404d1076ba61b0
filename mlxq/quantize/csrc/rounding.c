/* Error feedback a group at a time. Each group's grid is chosen when the feedback reaches it. */
#include "search.h"

typedef float Lanes[LANES];

/* out += a b, or with `transposed` a' b. `stride` is between the rows of a. */
INLINE void add_product(Lanes *out, size_t count, const float *a, size_t stride, int transposed,
                        const Lanes *b, size_t depth) {
    size_t across = transposed ? 1 : stride, along = transposed ? stride : 1;
    for (size_t i = 0; i < count; i += TILE) {
        Lanes sums[TILE] = {0};
        for (size_t j = 0; j < depth; j++)
            EACH_LANE EACH_IN_TILE(k) sums[k][l] += a[(i + k) * across + j * along] * b[j][l];
        EACH_LANE EACH_IN_TILE(k) out[i + k][l] += sums[k][l];
    }
}

/* Rounds one group's targets onto `grid` in turn, and sets the grid's error to what that costs. */
INLINE void feed(const Lanes *targets, const float *pivots, const float *spread, size_t size,
                 Levels levels, Grid *grid, Lanes *codes) {
    Lanes errors[MAX_GROUP], values[TILE], scale, bias, inverse, loss = {0};
    EACH_LANE {
        scale[l] = grid->scale[l];
        bias[l] = grid->bias[l];
        inverse[l] = reciprocal(scale[l]);
    }
    for (size_t first = 0; first < size; first += TILE) {
        memcpy(values, targets + first, sizeof values);
        add_product(values, TILE, spread + first, size, 1, errors, first);
        for (size_t i = first; i < first + TILE; i++) {
            float *value = values[i - first];
            for (size_t j = first; j < i; j++)
                EACH_LANE value[l] += spread[j * size + i] * errors[j][l];
            EACH_LANE {
                float code = nearest_level((value[l] - bias[l]) * inverse[l], levels);
                float rounded = code * scale[l] + bias[l], miss = value[l] - rounded;
                codes[i][l] = code;
                errors[i][l] = targets[i][l] - rounded;
                loss[l] += pivots[i] * miss * miss;
            }
        }
    }
    memcpy(grid->error, loss, sizeof loss);
}

/* The place in the table of the scale nearest to the one that fits each lane's largest target. */
INLINE void find_fitting(const Lanes *targets, size_t size, const Grids *grids, long *places) {
    Lanes largest = {0};
    for (size_t i = 0; i < size; i++) EACH_LANE {
        float magnitude = fabsf(targets[i][l]);
        largest[l] = magnitude > largest[l] ? magnitude : largest[l];
    }
    EACH_LANE {
        size_t low = 0, high = grids->scale_count - 1;
        while (low < high) {
            size_t middle = (low + high) / 2;
            float edge = (grids->scales[middle] + grids->scales[middle + 1]) / 2;
            if (edge < largest[l] / grids->levels.top) low = middle + 1;
            else high = middle;
        }
        places[l] = (long)low;
    }
}

INLINE void round_group(const Lanes *targets, const float *pivots, const float *spread, size_t size,
                        const Grids *grids, Grid *best, Lanes *codes) {
    if (grids->scale_count) {
        Grid trial = {0};
        long places[LANES], last = (long)grids->scale_count - 1;
        find_fitting(targets, size, grids, places);
        for (long further = grids->below; further < grids->above; further++) {
            EACH_LANE {
                long place = places[l] + further;
                trial.scale[l] = grids->scales[place < 0 ? 0 : place > last ? last : place];
            }
            feed(targets, pivots, spread, size, grids->levels, &trial, codes);
            if (further == grids->below) *best = trial;
            keep_better(best, &trial);
        }
    } else {
        Groups g;
        g.size = size;
        g.top = grids->levels.top;
        memcpy(g.centred, targets, size * sizeof *targets);
        centre(&g, pivots);
        search(&g, grids->trims, grids->trim_count, grids->refits, grids->storage, best);
    }
    feed(targets, pivots, spread, size, grids->levels, best, codes);
}

VECTORIZED
void round_groups(const float *weight, size_t rows, const Factor *factor, const Grids *grids,
                  float *codes, float *scales, float *biases) {
    size_t columns = factor->columns, size = factor->group, rank = factor->rank;
    Lanes state[MAX_RANK]; /* the errors so far, along each direction */
    Lanes own[MAX_GROUP], targets[MAX_GROUP], found[MAX_GROUP];
    Grid grid = {0};
    for (size_t row = 0; row < rows; row += LANES) {
        memset(state, 0, rank * sizeof *state);
        for (size_t first = 0; first < columns; first += size) {
            const int32_t *order = factor->order + first;
            size_t next = (size_t)order[first + size < columns ? size : 0] / size * size;
            EACH_LANE {
                size_t at = (row + l < rows ? row + l : row) * columns;
                for (size_t i = 0; i < size; i++) own[i][l] = weight[at + order[i]];
                for (size_t i = 0; i < size; i += 16) { /* groups come in no order */
                    __builtin_prefetch(weight + at + next + i);
                    __builtin_prefetch(codes + at + next + i, 1);
                }
            }
            memcpy(targets, own, size * sizeof *own);
            add_product(targets, size, factor->gains + first * rank, rank, 0, state, rank);
            round_group(targets, factor->pivots + first, factor->spread + first * size, size, grids,
                        &grid, found);
            for (size_t i = 0; i < size; i++)
                EACH_LANE own[i][l] -= found[i][l] * grid.scale[l] + grid.bias[l];
            add_product(state, rank, factor->directions + first * rank, rank, 1, own, size);
            for (size_t l = 0; l < LANES && row + l < rows; l++) {
                size_t at = (row + l) * columns;
                scales[(at + order[0]) / size] = grid.scale[l];
                biases[(at + order[0]) / size] = grid.bias[l];
                for (size_t i = 0; i < size; i++) codes[at + order[i]] = found[i][l];
            }
        }
    }
}
