#include "store/clock.h"

#include "base/error.h"
#include "base/memory.h"
#include "store/driver.h"

typedef struct mark {
    double seconds; /* on the CPU */
    rc_event event; /* on CUDA; kept after a reset, so that later marks reuse it */
} mark;

struct rc_clock {
    bool on_cuda;
    rc_cuda cuda;
    RC_LIST(mark) marks;
};

recoup_status rc_clock_new(int device, rc_clock **clock) {
    *clock = NULL;
    rc_clock *made = NULL;
    if (!RC_NEW(made, 1)) return rc_no_memory();
    made->on_cuda = device != RECOUP_CPU;
    recoup_status status = made->on_cuda ? rc_cuda_open(&made->cuda, device) : RECOUP_OK;
    if (status != RECOUP_OK) {
        rc_clock_free(made);
        return status;
    }
    *clock = made;
    return RECOUP_OK;
}

void rc_clock_free(rc_clock *clock) {
    if (!clock) return;
    for (size_t i = 0; i < clock->marks.capacity; i++)
        rc_cuda_free_event_outside(&clock->cuda, clock->marks.at[i].event);
    rc_cuda_close(&clock->cuda);
    rc_free(clock->marks.at);
    rc_free(clock);
}

static bool record(const rc_cuda *cuda, rc_event *event, rc_stream stream) {
    if (!rc_cuda_try_enter(cuda)) return false;
    return rc_cuda_leave_with(cuda, rc_cuda_record(cuda, event, RC_TO_TIME, stream)) == RECOUP_OK;
}

int32_t rc_clock_mark(rc_clock *clock, void *stream) {
    size_t index = clock->marks.count;
    if (index == INT32_MAX || !RC_RESERVE(clock->marks, index + 1)) return RC_NO_MARK;
    mark *next = &clock->marks.at[index];
    if (!clock->on_cuda) {
        next->seconds = rc_now_seconds();
    } else if (!record(&clock->cuda, &next->event, stream)) {
        return RC_NO_MARK;
    }
    return (int32_t)clock->marks.count++;
}

static bool is_set(const rc_clock *clock, int32_t index) {
    return index >= 0 && (size_t)index < clock->marks.count;
}

bool rc_clock_between(rc_clock *clock, int32_t from, int32_t to, double *seconds) {
    if (!is_set(clock, from) || !is_set(clock, to)) return false;
    const mark *marks = clock->marks.at;
    if (!clock->on_cuda) {
        *seconds = marks[to].seconds - marks[from].seconds;
        return true;
    }
    if (!rc_cuda_try_enter(&clock->cuda)) return false;
    rc_result result = rc_cuda_between(&clock->cuda, marks[from].event, marks[to].event, seconds);
    rc_cuda_leave(&clock->cuda);
    return result == RC_CUDA_SUCCESS;
}

void rc_clock_reset(rc_clock *clock) { clock->marks.count = 0; }
