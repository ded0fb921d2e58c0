// Dividing a kernel's work among threads whose cores differ in speed, as those of a virtual machine do.
#pragma once

#include <atomic>

#include "vectors.h"

// Each thread has an equal run of the items, and when that is done it helps with the others'.
class Shares {
    struct alignas(64) Run {
        std::atomic<Index> next;
        Index end;
    };
    std::vector<Run> runs;

   public:
    explicit Shares(Index items) : runs(omp_get_max_threads()) {
        for (Index i = 0, count = runs.size(); i < count; i++) {
            runs[i].next = items * i / count;
            runs[i].end = items * (i + 1) / count;
        }
    }

    // The calling thread's next items: half of what is left of a run. False when nothing is left of any.
    bool take(Index& start, Index& end) {
        for (size_t turn = 0; turn < runs.size(); turn++) {
            Run& run = runs[(omp_get_thread_num() + turn) % runs.size()];
            for (start = run.next; start < run.end;)
                if (run.next.compare_exchange_weak(start, end = start + pieces(run.end - start, 2))) return true;
        }
        return false;
    }
};
