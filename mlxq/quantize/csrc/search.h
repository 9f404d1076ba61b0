/* Each group's scale and bias, by weighted least squares from several clipped ranges. */
#ifndef MLXQ_SEARCH_H
#define MLXQ_SEARCH_H

#include <math.h>

#include "grid.h"

typedef struct {
    float scale[LANES], bias[LANES], error[LANES];
} Grid;

typedef struct {
    float centred[MAX_GROUP][LANES]; /* the weights, less their weighted mean */
    float mean[LANES], variance[LANES], low[LANES], high[LANES];
    float share[MAX_GROUP]; /* importance, summing to 1 */
    size_t size;
    float top;
} Groups;

/* Takes the weights that the caller has put in `centred`, and centres them. */
INLINE void centre(Groups *g, const float *importance) {
    float total = 0;
    for (size_t i = 0; i < g->size; i++) total += importance[i];
    for (size_t i = 0; i < g->size; i++) g->share[i] = importance[i] / total;
    EACH_LANE {
        g->mean[l] = g->variance[l] = 0;
        g->low[l] = g->high[l] = g->centred[0][l];
    }
    EACH_WEIGHT(g->size) {
        float w = g->centred[i][l];
        g->mean[l] += g->share[i] * w;
        g->low[l] = w < g->low[l] ? w : g->low[l];
        g->high[l] = w > g->high[l] ? w : g->high[l];
    }
    for (size_t i = 0; i < g->size; i++) EACH_LANE g->centred[i][l] -= g->mean[l];
}

/* Rounds onto `grid`, then moves its scale and bias to the best ones for those codes. The sums
   are of the residual, which keeps float32 accurate even at 8 bits. */
INLINE void refit(const Groups *g, Grid *grid) {
    float inverse[LANES], offset[LANES];
    float r[LANES] = {0}, rr[LANES] = {0}, xr[LANES] = {0}, xx[LANES];
    EACH_LANE {
        inverse[l] = reciprocal(grid->scale[l]);
        offset[l] = (g->mean[l] - grid->bias[l]) * inverse[l];
    }
    EACH_WEIGHT(g->size) {
        float x = g->centred[i][l] * inverse[l], position = x + offset[l];
        float residual = nearest_code(position, g->top) - position;
        float weighted = g->share[i] * residual;
        r[l] += weighted;
        rr[l] += weighted * residual;
        xr[l] += weighted * x;
    }
    EACH_LANE {
        xx[l] = g->variance[l] * inverse[l] * inverse[l];
        float residual_variance = rr[l] - r[l] * r[l];
        float code_variance = xx[l] + 2 * xr[l] + residual_variance;
        float gain = code_variance > 1e-6f ? (xx[l] + xr[l]) / code_variance : 1.0f;
        float miss = 1 - gain;
        float error = miss * miss * xx[l] - 2 * miss * gain * xr[l] + gain * gain * residual_variance;
        grid->error[l] = error * grid->scale[l] * grid->scale[l];
        grid->scale[l] *= gain;
        grid->bias[l] = g->mean[l] - grid->scale[l] * (offset[l] + r[l]);
    }
}

/* Rounds the grid to the stored type and measures what it then really costs. */
INLINE void store(const Groups *g, Grid *grid, Storage storage) {
    float inverse[LANES], shift[LANES];
    EACH_LANE {
        grid->scale[l] = stored(grid->scale[l], storage);
        grid->bias[l] = stored(grid->bias[l], storage);
        inverse[l] = reciprocal(grid->scale[l]);
        shift[l] = g->mean[l] - grid->bias[l];
    }
    float error[LANES] = {0}, scale[LANES];
    EACH_LANE scale[l] = grid->scale[l];
    EACH_WEIGHT(g->size) {
        float x = g->centred[i][l] + shift[l];
        float miss = nearest_code(x * inverse[l], g->top) * scale[l] - x;
        error[l] += g->share[i] * miss * miss;
    }
    EACH_LANE grid->error[l] = error[l];
}

INLINE void keep_better(Grid *best, const Grid *other) {
    EACH_LANE if (other->error[l] < best->error[l]) {
        best->scale[l] = other->scale[l];
        best->bias[l] = other->bias[l];
        best->error[l] = other->error[l];
    }
}

/* mx.quantize's grid: it starts from the larger extreme and passes through zero. */
INLINE void plain_grid(const Groups *g, Grid *grid) {
    EACH_LANE {
        int from_low = fabsf(g->low[l]) > fabsf(g->high[l]);
        float edge = from_low ? g->low[l] : g->high[l];
        float step = (g->high[l] - g->low[l]) / g->top;
        step = (step > 1e-7f ? step : 1e-7f) * (from_low ? 1 : -1);
        float steps = rintf(edge / step);
        grid->scale[l] = steps != 0 ? edge / steps : step;
        grid->bias[l] = steps != 0 ? edge : 0;
    }
}

INLINE void search(Groups *g, const float *trims, size_t trim_count, int refits, Storage storage,
                   Grid *best) {
    EACH_WEIGHT(g->size) g->variance[l] += g->share[i] * g->centred[i][l] * g->centred[i][l];
    Grid found, trial;
    for (size_t t = 0; t < trim_count; t++) {
        EACH_LANE {
            float range = g->high[l] - g->low[l];
            trial.bias[l] = g->low[l] + trims[2 * t] * range;
            trial.scale[l] = range * (1 - trims[2 * t] - trims[2 * t + 1]) / g->top;
        }
        refit(g, &trial);
        if (t == 0) found = trial;
        keep_better(&found, &trial);
    }
    for (int round = 0; round < refits; round++) refit(g, &found);

    /* The same grid from its other end rounds differently when stored. */
    EACH_LANE {
        trial.bias[l] = found.bias[l] + g->top * found.scale[l];
        trial.scale[l] = -found.scale[l];
    }
    plain_grid(g, best);
    store(g, best, storage);
    store(g, &found, storage);
    store(g, &trial, storage);
    keep_better(best, &found);
    keep_better(best, &trial);
}

#endif
