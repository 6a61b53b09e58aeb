#include "store/lane.h"

#include "base/error.h"

#include <string.h>

/* --- On the lane ----------------------------------------------------------------------------- */

static recoup_status carry_timed(rc_trip *trip) {
    double start_seconds = rc_now_seconds();
    double start_cpu_seconds = rc_thread_seconds();
    RC_TRY(trip->carry(trip->context));
    trip->seconds = rc_now_seconds() - start_seconds;
    /* Only when training on the CPU does the lane compete with compute for CPU time. */
    trip->cpu_seconds = trip->lane->is_cuda ? 0 : rc_thread_seconds() - start_cpu_seconds;
    return RECOUP_OK;
}

static recoup_status carry_on_cuda(rc_trip *trip) {
    const rc_cuda *cuda = &trip->lane->cuda;
    rc_stream stream = trip->lane->staging.stream;
    RC_TRY(rc_cuda_enter_aside(cuda));
    /* A timed trip waits before its clock starts, or the gauge would count the time of the earlier
     * kernels. An untimed trip only queues copies, so it leaves the waiting to the stream. */
    recoup_status status = trip->timed_bytes
                               ? RC_CUDA(cuda, cuEventSynchronize, trip->ready)
                               : RC_CUDA(cuda, cuStreamWaitEvent, stream, trip->ready, 0);
    if (status == RECOUP_OK) status = carry_timed(trip);
    rc_cuda_leave(cuda);
    /* Part of the copy may be queued, with no event after it. */
    if (status != RECOUP_OK) rc_cuda_drain(cuda, stream);
    return status;
}

static void run(void *argument) {
    rc_trip *trip = argument;
    trip->status = trip->lane->is_cuda ? carry_on_cuda(trip) : carry_timed(trip);
    if (trip->status == RECOUP_OK) return;
    rc_free(trip->message);
    trip->message = rc_duplicate(recoup_last_error(), strlen(recoup_last_error()) + 1, 1);
}

/* --- On the caller's thread ------------------------------------------------------------------ */

recoup_status rc_trip_start(rc_trip *trip, rc_lane *lane, void *stream) {
    const rc_cuda *cuda = &lane->cuda;
    trip->lane = lane;
    if (lane->is_cuda)
        RC_TRY(RC_IN_CONTEXT(cuda, rc_cuda_record(cuda, &trip->ready, RC_TO_SLEEP_ON, stream)));
    trip->is_running = true;
    trip->job = (rc_job){.run = run, .argument = trip};
    rc_worker_submit(lane->worker, &trip->job);
    return RECOUP_OK;
}

bool rc_trip_await_briefly(rc_trip *trip) {
    return !trip->is_running || rc_worker_await_briefly(trip->lane->worker, &trip->job);
}

void rc_trip_await(rc_trip *trip) {
    if (!trip->is_running) return;
    rc_worker_await(trip->lane->worker, &trip->job);
    trip->is_running = false;
    if (trip->status == RECOUP_OK)
        rc_gauge_observe(trip->lane->gauge, trip->timed_bytes, trip->seconds, trip->cpu_seconds);
}

recoup_status rc_trip_finish(rc_trip *trip) {
    rc_trip_await(trip);
    if (trip->status == RECOUP_OK) return RECOUP_OK;
    return rc_fail(trip->status, "%s", trip->message ? trip->message : "a transfer failed");
}

void rc_trip_clear(rc_trip *trip) {
    rc_free(trip->message);
    if (trip->ready) rc_cuda_free_event_outside(&trip->lane->cuda, trip->ready);
}

recoup_status rc_lane_open(rc_lane *lane, const char *name, int device, rc_gauge *gauge) {
    lane->is_cuda = device != RECOUP_CPU;
    lane->gauge = gauge;
    *gauge = rc_gauge_guess(400e6, 200e-6, lane->is_cuda ? 0 : 0.1e-9); /* a SATA drive */
    RC_TRY(rc_worker_new(name, &lane->worker));
    if (!lane->is_cuda) return RECOUP_OK;
    RC_TRY(rc_cuda_open(&lane->cuda, device));
    return rc_staging_open(&lane->staging, &lane->cuda, RC_LANE_PIECE_BYTES);
}

void rc_lane_close(rc_lane *lane) {
    rc_worker_free(lane->worker);
    rc_staging_close(&lane->staging);
    rc_cuda_close(&lane->cuda);
}
