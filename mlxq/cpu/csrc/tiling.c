// A tile interleaves TILE rows so that each vector lane works on a row of its own, and no sum has
// to cross lanes. It holds the same bytes as MLX's arrays, in another order:
//
//   floats:  [columns][TILE]
//   packed:  for each group, codes [group / BLOCK][bits][TILE][4 bytes], then scales [TILE] and
//            biases [TILE]
//
// A row's BLOCK codes fill 4 * bits bytes. These are cut into equal streams, two or four as the
// instruction set likes, and each 4-byte word holds the next `stream_bytes` of every stream.
#include "tiling.h"

#include "pool.h"

struct move {
    const struct matrix *matrix;
    struct stored stored;
    const int64_t *rows;  // those to untile
};

static long row_code_bytes(const struct matrix *matrix) {
    return matrix->columns * matrix->bits / 8;
}

long tile_bytes(const struct matrix *matrix) {
    long floats = matrix->bits ? 2 * matrix->columns / matrix->group : matrix->columns;
    return TILE * (row_code_bytes(matrix) + floats * float_bytes(matrix->type));
}

INLINE void copy(char *tiled, char *stored, long bytes, bool into_tile) {
    char *to = into_tile ? tiled : stored, *from = into_tile ? stored : tiled;
    if (bytes == 1) memcpy(to, from, 1);
    else if (bytes == 2) memcpy(to, from, 2);
    else memcpy(to, from, 4);
}

INLINE void move_row(const struct move *move, long row, long stored_row, bool into_tile, int unit) {
    const struct matrix matrix = *move->matrix;
    const long size = float_bytes(matrix.type), lane = row % TILE;
    char *tile = matrix.data + row / TILE * tile_bytes(&matrix);
    if (!matrix.bits) {
        char *stored = move->stored.weight + stored_row * matrix.columns * size;
        for (long column = 0; column < matrix.columns; column++)
            copy(tile + (column * TILE + lane) * size, stored + column * size, size, into_tile);
        return;
    }
    char *codes = move->stored.weight + stored_row * row_code_bytes(&matrix);
    const long groups = matrix.columns / matrix.group;
    for (long group = stored_row * groups; group < (stored_row + 1) * groups; group++) {
        for (int block = 0; block < matrix.group / BLOCK; block++, tile += matrix.bits * 4 * TILE)
            for (int offset = 0; offset < 4; offset += unit)
                for (int word = 0; word < matrix.bits; word++, codes += unit)
                    copy(tile + (word * TILE + lane) * 4 + offset, codes, unit, into_tile);
        copy(tile + lane * size, move->stored.scales + group * size, size, into_tile);
        copy(tile + (TILE + lane) * size, move->stored.biases + group * size, size, into_tile);
        tile += 2 * TILE * size;
    }
}

static void fill_tile(const void *context, long tile, void *scratch) {
    const struct move *move = context;
    const struct matrix *matrix = move->matrix;
    long end = smaller((tile + 1) * TILE, matrix->rows);
    if (end % TILE) memset(matrix->data + tile * tile_bytes(matrix), 0, tile_bytes(matrix));
    for (long row = tile * TILE; row < end; row++) {
        if (isa->stream_bytes == 1) move_row(move, row, row, true, 1);
        else move_row(move, row, row, true, 2);
    }
}

static void untile_row(const void *context, long index, void *scratch) {
    const struct move *move = context;
    move_row(move, move->rows[index], index, false, isa->stream_bytes);
}

void tile_matrix(const struct matrix *matrix, struct stored from) {
    struct move move = {matrix, from, NULL};
    run_job((struct job){fill_tile, &move, pieces(matrix->rows, TILE), tile_bytes(matrix), 0});
}

void untile_rows(const struct matrix *matrix, const int64_t *rows, long count, struct stored to) {
    struct move move = {matrix, to, rows};
    run_job((struct job){untile_row, &move, count, matrix->columns, 0});
}

struct groups {
    const uint8_t *codes;
    const float *scales, *biases;
    int bits, group;
    float *out;
};

static void dequantize_group(const void *context, long index, void *scratch) {
    const struct groups all = *(const struct groups *)context;
    const float scale = all.scales[index], bias = all.biases[index];
    for (long first = index * all.group; first < (index + 1) * all.group; first += 8) {
        uint64_t eight = 0;
        for (int byte = 0; byte < all.bits; byte++)
            eight |= (uint64_t)all.codes[first / 8 * all.bits + byte] << 8 * byte;
        for (int i = 0; i < 8; i++, eight >>= all.bits)
            all.out[first + i] = (int)(eight & ((1 << all.bits) - 1)) * scale + bias;
    }
}

void dequantize(const uint8_t *codes, const float *scales, const float *biases, int bits, int group,
                long groups, float *out) {
    struct groups all = {codes, scales, biases, bits, group, out};
    run_job((struct job){dequantize_group, &all, groups, group, 0});
}
