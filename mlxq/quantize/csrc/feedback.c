/* The column-by-column steps of error feedback, within one block of columns.
   Arrays are [column][row], and `rows` is a multiple of ROWS. */
#include "grid.h"

#define EACH_ROW for (int l = 0; l < ROWS; l++)

VECTORIZED
void round_with_feedback(const float *values, const float *targets, const float *scales,
                         const float *biases, const float *spread, size_t count, size_t rows,
                         Levels levels, float *codes) {
    float errors[MAX_GROUP][ROWS];
    for (size_t row = 0; row < rows; row += ROWS) {
        for (size_t i = 0; i < count; i++) {
            size_t at = i * rows + row;
            float value[ROWS], code[ROWS];
            EACH_ROW value[l] = targets[at + l];
            for (size_t j = 0; j < i; j++) EACH_ROW value[l] += spread[i * count + j] * errors[j][l];
            EACH_ROW {
                float scale = scales[at + l], bias = biases[at + l];
                code[l] = nearest_level((value[l] - bias) * reciprocal(scale), levels);
                errors[i][l] = values[at + l] - (code[l] * scale + bias);
            }
            EACH_ROW codes[at + l] = code[l];
        }
    }
}

VECTORIZED
void descend_codes(const float *gradient, float *codes, const float *scales, const float *hessian,
                   size_t count, size_t rows, Levels levels) {
    float moves[MAX_GROUP][ROWS];
    for (size_t row = 0; row < rows; row += ROWS) {
        for (size_t i = 0; i < count; i++) {
            size_t at = i * rows + row;
            float slope[ROWS], code[ROWS];
            EACH_ROW slope[l] = gradient[at + l];
            for (size_t j = 0; j < i; j++) EACH_ROW slope[l] += hessian[i * count + j] * moves[j][l];
            EACH_ROW {
                float scale = scales[row + l], step = reciprocal(hessian[i * count + i] * scale);
                code[l] = nearest_level(codes[at + l] - slope[l] * step, levels);
                moves[i][l] = (code[l] - codes[at + l]) * scale;
            }
            EACH_ROW codes[at + l] = code[l];
        }
    }
}
