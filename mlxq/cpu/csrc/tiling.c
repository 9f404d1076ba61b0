// A tile interleaves TILE rows so that each vector lane works on a row of its own, and no sum has
// to cross lanes. It holds the same bytes as MLX's arrays, in another order:
//
//   floats:  [columns][TILE]
//   packed:  for each group, codes [group / BLOCK][bits][TILE][4 bytes], then scales [TILE] and
//            biases [TILE], of which mxfp4 and nvfp4 have none
//
// A row's BLOCK codes fill 4 * bits bytes. These are cut into equal streams, two or four as the
// instruction set likes, and each 4-byte word holds the next `stream_bytes` of every stream.
// A group of nvfp4 is half a block, and is cut in the same way.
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
    if (matrix->bits) return matrix->columns / matrix->group * group_bytes(matrix);
    return TILE * matrix->columns * float_bytes(matrix->type);
}

long expert_bytes(const struct matrix *matrix) {
    return pieces(matrix->rows, TILE) * tile_bytes(matrix);
}

INLINE void copy(char *tiled, char *stored, long bytes, bool into_tile) {
    char *to = into_tile ? tiled : stored, *from = into_tile ? stored : tiled;
    if (bytes == 1) memcpy(to, from, 1);
    else if (bytes == 2) memcpy(to, from, 2);
    else memcpy(to, from, 4);
}

INLINE void move_row(const struct move *move, long row, long stored_row, bool into_tile, int unit) {
    const struct matrix matrix = *move->matrix;
    char *expert = matrix.data + row / matrix.rows * expert_bytes(&matrix);
    row %= matrix.rows;
    const long size = float_bytes(matrix.type), lane = row % TILE;
    char *tile = expert + row / TILE * tile_bytes(&matrix);
    if (!matrix.bits) {
        char *stored = move->stored.weight + stored_row * matrix.columns * size;
        for (long column = 0; column < matrix.columns; column++)
            copy(tile + (column * TILE + lane) * size, stored + column * size, size, into_tile);
        return;
    }
    char *codes = move->stored.weight + stored_row * row_code_bytes(&matrix);
    const long groups = matrix.columns / matrix.group;
    const int words = matrix.bits * smaller(matrix.group, BLOCK) / BLOCK;
    for (long group = stored_row * groups; group < (stored_row + 1) * groups; group++) {
        for (int column = 0; column < matrix.group; column += BLOCK, tile += words * 4 * TILE)
            for (int offset = 0; offset < 4; offset += unit)
                for (int word = 0; word < words; word++, codes += unit)
                    copy(tile + (word * TILE + lane) * 4 + offset, codes, unit, into_tile);
        copy(tile + lane * size, move->stored.scales + group * size, size, into_tile);
        tile += TILE * size;
        if (is_fp4(matrix.type)) continue;
        copy(tile + lane * size, move->stored.biases + group * size, size, into_tile);
        tile += TILE * size;
    }
}

static void fill_tile(const void *context, long tile, void *scratch) {
    const struct move *move = context;
    const struct matrix *matrix = move->matrix;
    const long each = pieces(matrix->rows, TILE), first = tile / each * matrix->rows;
    const long end = smaller((tile % each + 1) * TILE, matrix->rows);
    if (end % TILE) memset(matrix->data + tile * tile_bytes(matrix), 0, tile_bytes(matrix));
    for (long row = first + tile % each * TILE; row < first + end; row++) {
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
    const long tiles = matrix->experts * pieces(matrix->rows, TILE);
    run_job((struct job){fill_tile, &move, tiles, tile_bytes(matrix), 0});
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

// Each lane masks its own code of four, and a power of two stands in for the shift.
INLINE void dequantize_codes(const uint8_t *codes, int bits, int count, float scale, float bias,
                             float *out) {
    const quad_ints places = {1, 1 << bits, 1 << 2 * bits, 1 << 3 * bits};
    const quad shifts = 1 / __builtin_convertvector(places, quad);
    for (const float *end = out + count; out < end; codes += bits) {
        uint64_t eight = 0;
        for (int byte = 0; byte < bits; byte++) eight |= (uint64_t)codes[byte] << 8 * byte;
        for (int half = 0; half < 2; half++, eight >>= 4 * bits, out += 4) {
            const quad_ints masked = (int32_t)(eight & 0xffffff) & places * ((1 << bits) - 1);
            const quad values = __builtin_convertvector(masked, quad) * shifts * scale + bias;
            memcpy(out, &values, sizeof values);
        }
    }
}

static void dequantize_group(const void *context, long index, void *scratch) {
    const struct groups all = *(const struct groups *)context;
    const float scale = all.scales[index], bias = all.biases[index];
    const uint8_t *restrict codes = all.codes + index * (all.group / 8) * all.bits;
    float *restrict out = all.out + index * all.group;
#define CASE(bits) case bits: dequantize_codes(codes, bits, all.group, scale, bias, out); return;
    switch (all.bits) { CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
#undef CASE
    for (int i = 0; i < all.group; i++) out[i] = codes[i] * scale + bias;
}

void dequantize(const uint8_t *codes, const float *scales, const float *biases, int bits, int group,
                long groups, float *out) {
    struct groups all = {codes, scales, biases, bits, group, out};
    run_job((struct job){dequantize_group, &all, groups, group / 8, 0});
}
