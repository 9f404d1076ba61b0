// Runs one kernel for check.py: sizes come as arguments, arrays on stdin, the result on stdout.
#include <stdio.h>
#include <stdlib.h>

#include "float_ops.h"
#include "multiply.h"
#include "pool.h"
#include "tiling.h"

static void *input(long bytes) {
    void *data = allocate(bytes);
    if (!data || fread(data, 1, bytes, stdin) != (size_t)bytes) exit(2);
    return data;
}

static float *input_floats(long count) { return input(count * sizeof(float)); }

static struct tensor tensor(float *data, long heads, long tokens, long width) {
    return (struct tensor){data, 1, heads, tokens, width, 0, tokens * width, width};
}

static void product(long tokens, struct matrix matrix, float *out) {
    const long count = matrix.rows * matrix.columns, size = float_bytes(matrix.type);
    float *x = input_floats(tokens * matrix.columns);
    struct stored stored = {.weight = input(matrix.bits ? count * matrix.bits / 8 : count * size)};
    if (matrix.bits) stored.scales = input(count / matrix.group * size);
    if (matrix.bits && !is_fp4(matrix.type)) stored.biases = input(count / matrix.group * size);
    matrix.data = allocate(pieces(matrix.rows, TILE) * tile_bytes(&matrix));
    tile_matrix(&matrix, stored);
    struct route *routes = allocate(tokens * sizeof *routes);
    for (long t = 0; t < tokens; t++) routes[t] = (struct route){x + t * matrix.columns, 0, t, 0};
    multiply(routes, tokens, &(struct product){&matrix, out, matrix.rows}, 1);
}

static void attention(long heads, long tokens, long width, float *out) {
    struct attention op = {.out = tensor(out, heads, tokens, width), .scale = 0.25f, .causal = true};
    op.queries = tensor(input_floats(heads * tokens * width), heads, tokens, width);
    op.keys = tensor(input_floats(tokens * width), 1, tokens, width);
    op.values = tensor(input_floats(tokens * width), 1, tokens, width);
    run_attention(op);
}

int main(int argc, char **argv) {
    isa = supported_isa(0);
    if (argc < 3 || argc > 10 || strcmp(isa->name, "NEON")) return 1;
    set_thread_count(3);
    const long count = atol(argv[2]);
    long n[7] = {0};
    for (int i = 3; i < argc; i++) n[i - 3] = atol(argv[i]);
    float *out = allocate(count * sizeof *out);

    if (!strcmp(argv[1], "multiply")) {
        product(n[0], (struct matrix){NULL, n[1], n[2], n[3], n[4], n[5], .experts = 1}, out);
    } else if (!strcmp(argv[1], "attention")) {
        attention(n[0], n[1], n[2], out);
    } else if (!strcmp(argv[1], "delta")) {
        float *qkg = input_floats(3 * n[0]), *value = input_floats(count);
        float *state = input_floats(count * n[0]);
        struct delta_token token = {qkg, qkg + n[0], qkg + 2 * n[0], value, 0.5f, n[0], count, out};
        isa->delta_step(&token, state, state);
    } else if (!strcmp(argv[1], "round")) {
        const long groups = count / 64;
        float *x = input_floats(count), *scales = allocate(8 * groups), *biases = scales + groups;
        uint8_t *codes = allocate(count);
        run_plain_rounding(
            (struct plain_rounding){(char *)x, FLOAT32, groups, n[0], 64, codes, scales, biases});
        dequantize(codes, scales, biases, n[0], 64, groups, out);
    } else if (!strcmp(argv[1], "norm")) {
        isa->norm(input_floats(count), NULL, NULL, 1e-5f, n[0], count, out);
    } else if (!strcmp(argv[1], "activate")) {
        isa->activate(n[0], input_floats(count), NULL, count, out);
    } else if (!strcmp(argv[1], "combine")) {
        float *a = input_floats(count);
        isa->combine(n[0], a, true, input_floats(n[1] ? count : 1), n[1], count, out);
    } else {
        float *x = input_floats(count);
        isa->rope(x, input_floats(count), count / 2, n[0], out);
    }
    return fwrite(out, sizeof *out, count, stdout) != (size_t)count;
}
