// Each thread starts on its own run of a job's items, which keeps its reads sequential, and then
// takes from the others' runs. So the caller never waits for a thread that has not started, as
// happens when there are more threads than free cores.
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

enum {
    WORTH_SHARING_NS = 3000,
    // The work that a thread takes at a time. Each claim stalls its reads, so they start large.
    LEAST_CLAIM_NS = 1000,
    MOST_CLAIM_NS = 30000,
    SPINS_PER_YIELD = 256,
    PATIENCE_NS = 250000,  // a yield can lose the core for milliseconds, so a thread waits first
    STAY_AWAKE_NS = 500000,  // longer than the pause between two tokens
    LINE = 128,
};

static struct {
    struct job job;
    char *scratch;
    long least_claim, most_claim;  // in items
    _Alignas(LINE) atomic_uint epoch;  // odd while a job is open
    _Alignas(LINE) atomic_int inside;  // workers that may be reading the job
    _Alignas(LINE) atomic_int asleep;
    struct {
        _Alignas(LINE) atomic_long next;
        long end;
    } runs[MAX_THREADS];
} pool;

static atomic_int threads = 1;
static int started = 1;  // the caller is thread 0
static pthread_mutex_t one_job = PTHREAD_MUTEX_INITIALIZER, sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void work(int thread) {
    int count = threads;
    if (thread >= count) return;
    void *scratch = pool.scratch ? pool.scratch + thread * pool.job.scratch_bytes : NULL;
    for (int step = 0; step < count; step++) {
        atomic_long *next = &pool.runs[(thread + step) % count].next;
        long end = pool.runs[(thread + step) % count].end;
        for (long left; (left = end - *next) > 0;) {
            long claim = left / 4 < pool.most_claim ? left / 4 : pool.most_claim;
            if (claim < pool.least_claim) claim = pool.least_claim;
            long first = atomic_fetch_add(next, claim);
            for (long item = first; item < first + claim && item < end; item++)
                pool.job.run(pool.job.context, item, scratch);
        }
    }
}

static void wait_for_change(unsigned seen) {
    const int64_t start = now();
    for (unsigned spins = 1; pool.epoch == seen; spins++) {
        relax();
        if (spins % SPINS_PER_YIELD || now() < start + PATIENCE_NS) continue;
        sched_yield();
        if (now() < start + STAY_AWAKE_NS) continue;
        pthread_mutex_lock(&sleep_lock);
        pool.asleep++;
        while (pool.epoch == seen) pthread_cond_wait(&wake, &sleep_lock);
        pool.asleep--;
        pthread_mutex_unlock(&sleep_lock);
    }
}

static void *worker(void *thread) {
    for (;;) {
        unsigned epoch = pool.epoch;
        if (epoch % 2) {
            pool.inside++;
            if (pool.epoch == epoch) work((int)(intptr_t)thread);
            pool.inside--;
        }
        wait_for_change(epoch);
    }
    return NULL;
}

// A forked child has none of the workers, and may have inherited locks that they held.
static void forget_workers(void) {
    one_job = sleep_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    pool.epoch = 0;
    pool.inside = 0;
    pool.asleep = 0;
    started = 1;
}

__attribute__((constructor)) static void watch_for_forks(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}

static void start_workers(void) {
    for (pthread_t thread; started < threads; started++) {
        if (pthread_create(&thread, NULL, worker, (void *)(intptr_t)started)) {
            threads = started;
            return;
        }
        pthread_detach(thread);
    }
}

static void wait_for_workers(void) {
    int64_t deadline = 0;
    for (unsigned spins = 1; pool.inside; spins++) {
        relax();
        if (spins % SPINS_PER_YIELD) continue;
        if (!deadline) deadline = now() + PATIENCE_NS + 2 * pool.job.nanoseconds;
        if (now() > deadline) sched_yield();
    }
}

static void share(struct job job, char *scratch) {
    pool.job = job;
    pool.scratch = scratch;
    pool.least_claim = 1 + LEAST_CLAIM_NS / (job.nanoseconds + 1);
    pool.most_claim = MOST_CLAIM_NS / (job.nanoseconds + 1);
    for (int thread = 0, count = threads; thread < count; thread++) {
        atomic_store_explicit(&pool.runs[thread].next, job.items * thread / count,
                              memory_order_relaxed);
        pool.runs[thread].end = job.items * (thread + 1) / count;
    }
    pool.epoch++;
    if (pool.asleep) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&wake);
        pthread_mutex_unlock(&sleep_lock);
    }
    work(0);
    pool.epoch++;
    wait_for_workers();
}

bool run_job(struct job job) {
    bool shared = threads > 1 && job.items > 1 && job.items * job.nanoseconds >= WORTH_SHARING_NS;
    if (shared) {
        pthread_mutex_lock(&one_job);
        start_workers();
    }
    job.scratch_bytes = (job.scratch_bytes + LINE - 1) / LINE * LINE;
    char *scratch = job.scratch_bytes ? allocate(job.scratch_bytes * (shared ? threads : 1)) : NULL;
    bool ready = scratch || !job.scratch_bytes;
    if (ready && shared)
        share(job, scratch);
    else if (ready)
        for (long item = 0; item < job.items; item++) job.run(job.context, item, scratch);
    if (shared) pthread_mutex_unlock(&one_job);
    free(scratch);
    return ready;
}

void set_thread_count(int count) {
    pthread_mutex_lock(&one_job);
    threads = count < 1 ? 1 : count > MAX_THREADS ? MAX_THREADS : count;
    pthread_mutex_unlock(&one_job);
}

int thread_count(void) { return threads; }

void *allocate(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, 64, bytes ? bytes : 1) ? NULL : memory;
}
