#include "program.h"

#include <stdlib.h>

#include "multiply.h"
#include "pool.h"

// Instructions that each token goes through alone, so that its frame stays in one core's cache.
struct stretch {
    const struct instruction *first, *end;
    const struct batch *batch;
};

static void run_stretch(const void *context, long token, void *scratch) {
    const struct stretch *stretch = context;
    for (const struct instruction *each = stretch->first; each < stretch->end; each++)
        run_on_token(each, stretch->batch, token);
}

static bool run_on_tokens(struct stretch stretch) {
    long floats = 0;
    for (const struct instruction *each = stretch.first; each < stretch.end; each++)
        floats += each->op == STORE ? 16 * each->in[0].width : each->in[0].width;
    return run_job((struct job){run_stretch, &stretch, stretch.batch->tokens, floats / 4, 0});
}

static bool is_same(struct operand a, struct operand b) {
    return a.constant == b.constant && a.offset == b.offset && a.width == b.width;
}

static long rows_for_each_token(const struct instruction *product) {
    return product->out.width / product->matrix.rows;
}

// Such products round their inputs once, and are one job for the threads.
static bool go_together(const struct instruction *a, const struct instruction *b) {
    return b->op == PRODUCT && is_same(a->in[0], b->in[0]) && is_same(a->in[1], b->in[1]) &&
           a->matrix.columns == b->matrix.columns && a->matrix.group == b->matrix.group &&
           a->matrix.experts == b->matrix.experts &&
           rows_for_each_token(a) == rows_for_each_token(b);
}

static bool run_products(const struct instruction *first, int count, const struct batch *batch) {
    const long each = rows_for_each_token(first), columns = first->matrix.columns;
    const long x_stride = first->in[0].width == columns ? 0 : columns;
    struct route *routes = allocate(batch->tokens * each * sizeof *routes);
    if (!routes) return false;
    for (long token = 0; token < batch->tokens; token++) {
        const float *x = floats_of(batch, first->in[0], token);
        const float *experts = floats_of(batch, first->in[1], token);
        for (long nth = 0; nth < each; nth++) {
            const long expert = experts ? index_within(experts[nth], first->matrix.experts) : 0;
            routes[token * each + nth] = (struct route){x + nth * x_stride, expert, token, nth};
        }
    }
    struct product products[MOST_PRODUCTS];
    for (int i = 0; i < count; i++)
        products[i] = (struct product){&first[i].matrix, floats_of(batch, first[i].out, 0),
                                       stride_of(batch, first[i].out)};
    const bool done = multiply(routes, batch->tokens * each, products, count);
    free(routes);
    return done;
}

bool run_program(const struct instruction *instructions, long count, const struct batch *batch) {
    const struct instruction *end = instructions + count, *next;
    bool done = true;
    for (const struct instruction *first = instructions; done && first < end; first = next) {
        next = first + 1;
        switch (first->op) {
        case PRODUCT:
            while (next < end && next - first < MOST_PRODUCTS && go_together(first, next)) next++;
            done = run_products(first, next - first, batch);
            break;
        case ATTEND: done = attend_batch(first, batch); break;
        case CONVOLVE: done = convolve_batch(first, batch); break;
        case DELTA_RULE: done = delta_rule_batch(first, batch); break;
        default:
            while (next < end && next->op < PRODUCT) next++;
            done = run_on_tokens((struct stretch){first, next, batch});
        }
    }
    return done;
}
