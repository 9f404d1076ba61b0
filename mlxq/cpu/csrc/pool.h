// Threads that stay up between calls.
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { MAX_THREADS = 256 };

struct job {
    void (*run)(const void *context, long item, void *scratch);
    const void *context;
    long items;
    long nanoseconds;  // a rough cost of one item, which decides how the items are shared
    size_t scratch_bytes;  // for each thread
};

// Runs every item and waits for them. False means that memory ran out.
bool run_job(struct job job);

void set_thread_count(int count);
int thread_count(void);

// Aligned to a cache line; NULL if memory ran out.
void *allocate(size_t bytes);
