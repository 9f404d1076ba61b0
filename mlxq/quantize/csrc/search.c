/* Rounding each group of a matrix onto its best grid. */
#include "search.h"

VECTORIZED
void search_groups(const float *weight, const float *importance, size_t rows, size_t columns,
                   size_t group, float top, Storage storage, const float *trims, size_t trim_count,
                   int refits, uint8_t *codes, float *scales, float *biases) {
    Groups g = {.size = group, .top = top};
    Grid best;
    for (size_t row = 0; row < rows; row += LANES) {
        for (size_t column = 0; column < columns; column += group) {
            EACH_LANE {
                const float *own = weight + (row + l < rows ? row + l : row) * columns + column;
                for (size_t i = 0; i < group; i++) g.centred[i][l] = own[i];
            }
            centre(&g, importance + column);
            search(&g, trims, trim_count, refits, storage, &best);
            for (size_t l = 0; l < LANES && row + l < rows; l++) {
                size_t at = (row + l) * columns + column;
                float bias = best.bias[l], inverse = reciprocal(best.scale[l]);
                scales[at / group] = best.scale[l];
                biases[at / group] = bias;
                uint8_t rounded[MAX_GROUP];
                for (size_t i = 0; i < group; i++)
                    rounded[i] = (uint8_t)(int)nearest_code((weight[at + i] - bias) * inverse, top);
                memcpy(codes + at, rounded, group);
            }
        }
    }
}
