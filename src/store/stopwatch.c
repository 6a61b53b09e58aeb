#include "store/stopwatch.h"

static bool record(const rc_cuda *cuda, rc_event *event, rc_stream stream) {
    return rc_cuda_record(cuda, event, RC_TO_TIME, stream) == RECOUP_OK;
}

void rc_stopwatch_start(rc_stopwatch *watch, const rc_cuda *cuda, rc_stream stream) {
    watch->running = watch->stopped_count - watch->read_count < RC_LAPS &&
                     record(cuda, &watch->laps[watch->stopped_count % RC_LAPS].start, stream);
}

void rc_stopwatch_stop(rc_stopwatch *watch, const rc_cuda *cuda, rc_stream stream, size_t bytes) {
    rc_lap *lap = &watch->laps[watch->stopped_count % RC_LAPS];
    if (watch->running && record(cuda, &lap->end, stream)) {
        lap->bytes = bytes;
        watch->stopped_count++;
    }
    watch->running = false;
}

void rc_stopwatch_read(rc_stopwatch *watch, const rc_cuda *cuda, rc_gauge *gauge) {
    for (; watch->read_count < watch->stopped_count; watch->read_count++) {
        const rc_lap *lap = &watch->laps[watch->read_count % RC_LAPS];
        double seconds = 0;
        rc_result result = rc_cuda_between(cuda, lap->start, lap->end, &seconds);
        if (result == RC_CUDA_ERROR_NOT_READY) return;
        if (result == RC_CUDA_SUCCESS) rc_gauge_observe(gauge, lap->bytes, seconds, 0);
    }
}

void rc_stopwatch_clear(rc_stopwatch *watch, const rc_cuda *cuda) {
    for (size_t i = 0; i < RC_LAPS; i++) {
        rc_cuda_free_event(cuda, watch->laps[i].start);
        rc_cuda_free_event(cuda, watch->laps[i].end);
    }
    *watch = (rc_stopwatch){0};
}
